"""Jobs of real processes, with nothing above them that would end the survivors."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from llm.cluster.membership import Membership

ROOT = Path(__file__).parents[2]
PATIENCE = 240  # seconds, after which a test is taken to hang


def environment(**changes):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    return os.environ | {"JAX_PLATFORMS": "cpu", "PATH": path, "PYTHONPATH": str(ROOT)} | changes


@contextlib.contextmanager
def started(commands, environments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        workers = []
        for command, changes in zip(commands, environments, strict=True):
            worker = subprocess.Popen(list(map(str, command)), env=environment(**changes), **pipes)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        yield workers


def job(count, *arguments, module="tests.cluster.worker", each=lambda _: {}, **changes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return started(
        [[sys.executable, "-m", module, *arguments]] * count,
        [Membership(address, count, n).environment() | changes | each(n) for n in range(count)],
    )


def ends(workers):
    """The statuses, and what each printed on stdout and on stderr."""
    outputs, errors = zip(
        *(worker.communicate(timeout=PATIENCE) for worker in workers), strict=True
    )
    return [worker.returncode for worker in workers], outputs, errors


def finish(*arguments, **options):
    with job(*arguments, **options) as workers:
        statuses, outputs, errors = ends(workers)
    assert not any(statuses), "\n".join(errors)
    return outputs, errors


def wait_for_rows(run_dir, count, worker):
    deadline, file = time.monotonic() + PATIENCE, run_dir / "metrics.jsonl"
    while not file.exists() or file.read_text().count("\n") < count:
        assert worker.poll() is None, worker.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)
