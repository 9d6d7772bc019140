"""Ctrl-C and SIGTERM wait until every process has saved the same step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from llm.cluster import hosts
from llm.errors import Interrupted
from llm.sharding import spec

type Poll = Callable[[], Callable[[], int]]
"""Call it before a step, and its result after, for the number of a signal or 0."""


@contextlib.contextmanager
def deferred() -> Iterator[Poll]:
    """A second signal acts at once. With several processes only Ctrl-C does: schedulers repeat."""
    received = [0]
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hosts.count() > 1:
        numbers.append(signal.SIGUSR1)  # the one that mpirun passes on
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # Python delivers signals to the main thread only

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def defer(number: int, _: Any) -> None:
        received[0] = number
        if hosts.count() == 1 or number == signal.SIGINT:
            restore()

    def poll() -> Callable[[], int]:
        if hosts.count() == 1:
            return lambda: received[0]
        # On the devices, in their queue, so that no process waits for another to ask.
        mesh, own = jax.sharding.get_mesh(), np.int32(received)
        sharding = jax.NamedSharding(mesh, spec("A", [mesh.size]))
        return jax.make_array_from_callback((mesh.size,), sharding, lambda _: own).max().item

    previous = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield poll
    except Interrupted:
        if hosts.count() > 1:  # they are all leaving, and one that hurried would abort the rest
            previous |= {number: signal.SIG_IGN for number in numbers[1:]}
        raise
    finally:
        restore()
