"""Joins the processes of a job, lets them agree, and ends them all when one fails.

With one process, everything here does the obvious thing at no cost. All processes must make the
same calls in the same order, from one thread.
"""

import atexit
import contextlib
import faulthandler
import functools
import ipaddress
import itertools
import json
import logging
import math
import os
import re
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm import files
from llm.cluster import membership
from llm.errors import UserError

CRASHED = 70
"""The exit status of a job in which a process raised or hung."""
SLOW = 3
"""The patience for compiling, loading and saving."""

_FAILURE = "ropewalk/failure"
_TICK = 0.25  # seconds
_FOR_EVER = 2**31 - 1  # milliseconds; the wait ends sooner if a process fails


@dataclass
class _Activity:
    what: str
    limit: float
    seconds: float = 0.0
    """Counted in ticks, so that time spent suspended is left out."""


class _Job:
    client: Any = None
    """Of JAX's coordination service, which has a key-value store."""
    count, index, timeout = 1, 0, 600
    joining = False
    activity: _Activity | None = None
    exchanges = itertools.count()


def count() -> int:
    return _Job.count


def index() -> int:
    return _Job.index


def is_first() -> bool:
    """Process 0 writes what there is only one of."""
    return _Job.index == 0


def timeout() -> int:
    return _Job.timeout


@functools.cache
def join() -> None:
    """Call before the first JAX operation. A program's own `jax.distributed` is taken over."""
    import jax
    from jax._src.distributed import global_state

    _Job.timeout = membership.timeout(os.environ)
    if not jax.distributed.is_initialized():
        _connect()
    if global_state.client:
        _Job.client, _Job.index = global_state.client, global_state.process_id
        _Job.count = global_state.num_processes
        if not is_first():
            logging.getLogger("llm").setLevel(logging.WARNING)
        sys.excepthook = _after_uncaught
        ended = threading.Event()
        watcher = threading.Thread(target=_watch, args=(ended,), daemon=True)
        watcher.start()
        atexit.register(watcher.join)  # these run last to first, and before JAX's shutdown
        atexit.register(ended.set)


def _connect() -> None:
    import jax

    on_tpus = os.environ.get("ROPEWALK_CLUSTER")
    if on_tpus not in (None, "gcetpu", "gketpu"):
        raise UserError(f"ROPEWALK_CLUSTER is gcetpu or gketpu, not {on_tpus!r}")
    if not (on_tpus or (member := membership.find(os.environ))):
        return
    sys.excepthook = _after_uncaught  # a failure to join is worth a restart too
    _Job.joining = True
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    initialise = functools.partial(
        jax.distributed.initialize,
        cluster_detection_method=on_tpus or "deactivate",
        initialization_timeout=max(timeout(), 60),
        heartbeat_timeout_seconds=min(timeout(), 60),
        shutdown_timeout_seconds=max(timeout(), 60),
    )
    if on_tpus:
        return initialise()
    assert member
    host, _, port = member.coordinator.rpartition(":")
    # Debian resolves a host's own name to loopback, where no other host could reach it.
    misled = member.index == 0 and not _is_literal(host) and _own_address(host).is_loopback
    listen = f"[::]:{port}" if misled else member.coordinator
    initialise(
        *member[:3],
        local_device_ids=member.own_gpus(os.environ),
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", listen),
    )
    _bind_cpu_collectives(host)


def _bind_cpu_collectives(coordinator: str) -> None:
    """Gloo would listen on whatever the host's name resolves to. JAX has no setting for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make_client() -> Any:
        client, address = distributed.global_state.client, str(_own_address(coordinator))
        gloo = _jax.make_gloo_tcp_collectives(client, hostname=address)
        return xla_bridge.make_cpu_client(collectives=gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def _is_literal(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host.strip("[]")))
    return host == "localhost"


def _own_address(towards: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """This host's end of the route to another. No packet is sent."""
    for _ in range(60):  # a new pod's name takes a while to be known
        try:
            way = min(socket.getaddrinfo(towards.strip("[]"), 9))  # IPv4 first
            with socket.socket(way[0], socket.SOCK_DGRAM) as probe:
                probe.connect(way[4])
                return ipaddress.ip_address(probe.getsockname()[0])
        except OSError as error:
            reason = error
            time.sleep(1)
    raise UserError(f"there is no way to the coordinator, {towards}: {reason}")


def gather[T](value: T) -> list[T]:
    """Every process's value, which must survive JSON. It returns when all have come."""
    if count() == 1:
        return [value]
    key = f"ropewalk/{next(_Job.exchanges)}"
    _Job.client.key_value_set(f"{key}/{index():06}", json.dumps(value))
    with watched("waiting for the others", math.inf):  # one that hangs has a limit of its own
        _Job.client.wait_at_barrier(key, _FOR_EVER)
    return [json.loads(text) for _, text in sorted(_Job.client.key_value_dir_get(f"{key}/"))]


def barrier() -> None:
    gather(None)


def from_first[T](make: Callable[[], T]) -> T:
    """Only process 0 calls `make`."""
    return gather(make() if is_first() else None)[0]  # type: ignore[return-value]


def require_same(value: Any, what: str) -> None:
    values = gather(json.loads(json.dumps(value)))
    if others := [n for n, each in enumerate(values) if each != values[0]]:
        raise UserError(f"processes 0 and {others[0]} do not have the same {what}")


def all_see(folder: Path) -> bool:
    """Whether the folder is the same one for every process."""
    if count() == 1 or files.is_remote(folder):
        return True
    probe = folder / from_first(lambda: f".probe-{uuid.uuid4().hex}")
    from_first(lambda: files.write_atomically(probe, b""))
    seen = all(gather(probe.exists()))
    from_first(probe.unlink)
    return seen


@contextlib.contextmanager
def watched(what: str, patience: float = 1) -> Iterator[None]:
    """Ends a job of several processes after `patience` timeouts in the block.

    An inner block has its own limit, and its end counts as progress.
    """
    outer, _Job.activity = _Job.activity, _Activity(what, patience * timeout())
    try:
        yield
    finally:
        _Job.activity = outer and _Activity(outer.what, outer.limit)


def abandon(status: int, cause: str) -> None:
    """End every process of the job at once. A process that is on its own just returns.

    An orderly exit would wait for the others, which may be waiting for this one.
    """
    if _Job.client or _Job.joining:
        threading.Timer(5, os._exit, [status]).start()  # the coordinator may not answer
        with contextlib.suppress(Exception):
            _Job.client.key_value_set(_FAILURE, json.dumps([index(), status, cause]))
        _exit(status)


def _exit(status: int) -> None:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    time.sleep(4 * _TICK if is_first() else 0)  # the others read the cause from this process
    os._exit(status)


def _after_uncaught(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    with contextlib.suppress(OSError):
        if re.search("Gloo .*by peer", str(error)):  # the cause is in the other's log
            print("error: the connection to another process was lost", file=sys.stderr)
        else:
            traceback.print_exception(error)
    abandon(CRASHED, f"{kind.__name__}: {error}")


def _watch(ended: threading.Event) -> None:
    def say(message: str) -> None:
        with contextlib.suppress(OSError):
            print(f"error: {message}", file=sys.stderr)

    while not ended.wait(_TICK):
        if os.environ.get(membership.LAUNCHER, str(os.getppid())) != str(os.getppid()):
            abandon(CRASHED, "its launcher has gone")
        if activity := _Job.activity:
            activity.seconds += _TICK
            if activity.seconds > activity.limit:
                cause = f"it has been {activity.what} for {activity.limit:.0f} s"
                say(f"process {index()} hangs: {cause}; if that is normal, raise ROPEWALK_TIMEOUT")
                faulthandler.dump_traceback(2)
                abandon(CRASHED, cause)
        try:
            process, status, cause = json.loads(_Job.client.key_value_try_get(_FAILURE))
        except Exception:  # nothing has failed; or the coordinator has, and JAX ends this process
            continue
        if process != index():
            doing = f" (process {index()} was {activity.what})" if activity else ""
            say(f"process {process} ended the job: {cause}{doing}")
            _exit(status)
