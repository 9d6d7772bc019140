"""Runs one command as several processes on this machine, over loopback."""

import contextlib
import itertools
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Sequence
from typing import IO

from llm.cluster.membership import JOB, LAUNCHER, LOOPBACK, Membership

log = logging.getLogger(__name__)

_GRACE = 3  # seconds in which the others may say why they end
_FINAL = (0, 1, 2)  # finished, diverged, or a mistake: a restart would end the same way
_CHATTER = re.compile(rb"\[Gloo\] Rank \d+ is connected")  # several a process, and of no use


def launch(command: Sequence[str], processes: int, restarts: int) -> int:
    """The exit status of the first process to fail. Ctrl-C and SIGTERM are passed on."""
    os.environ[JOB] = uuid.uuid4().hex
    workers: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        for worker in workers:
            worker.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    for attempt in range(1 + restarts):
        if attempt:
            log.warning("restart %d of %d", attempt, restarts)
        workers.clear()
        status = _run(command, processes, workers)
        if received or status in _FINAL:
            break
    return status


def _run(command: Sequence[str], count: int, workers: list[subprocess.Popen[bytes]]) -> int:
    with socket.create_server((LOOPBACK, 0)) as free:
        coordinator = f"{LOOPBACK}:{free.getsockname()[1]}"
    labellers = []
    try:
        for index in range(count):
            workers.append(_start(command, Membership(coordinator, count, index, count, index)))
            labellers.append(threading.Thread(target=_label, args=(index, workers[-1].stderr)))
            labellers[-1].start()
        while not any(statuses := [worker.poll() for worker in workers]) and None in statuses:
            time.sleep(0.05)
        deadline = time.monotonic() + _GRACE
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(deadline - time.monotonic())
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
        for labeller in labellers:
            labeller.join()
    # JAX aborts the survivors of a failure, so an abort is the least telling status.
    failures = [
        (status == -signal.SIGABRT, n, status) for n, status in enumerate(statuses) if status
    ]
    if not failures:
        return 0
    _, index, status = min(failures)
    if status < 0:
        log.error("error: process %d was ended by %s", index, signal.Signals(-status).name)
    return 128 - status if status < 0 else status


def _start(command: Sequence[str], member: Membership) -> subprocess.Popen[bytes]:
    environment = {**os.environ, **member.environment(), LAUNCHER: str(os.getpid())}
    # In a session of its own, so that Ctrl-C reaches it only once, through us.
    worker = subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    if hasattr(os, "sched_setaffinity"):  # XLA starts a thread for every core that it may use
        cores = sorted(os.sched_getaffinity(0))
        if each := len(cores) // member.count:
            os.sched_setaffinity(worker.pid, cores[member.index * each :][:each])
    return worker


def _label(index: int, stream: IO[bytes]) -> None:
    with stream:
        for line in itertools.filterfalse(_CHATTER.match, stream):
            with contextlib.suppress(OSError):  # a worker must never block on a full pipe
                sys.stderr.write(f"[{index}] {line.decode(errors='replace')}")
                sys.stderr.flush()
