"""This process's place in a job, as its scheduler states it in the environment.

JAX's own detection may ask a cloud's metadata service, gives a process one GPU however many its
node has, and listens on every interface.
"""

import glob
import importlib.util
import math
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from llm.errors import UserError

type Environment = Mapping[str, str]

LOOPBACK = "127.0.0.1"
LAUNCHER = "ROPEWALK_LAUNCHER"
"""Holds the process id of `ropewalk launch`."""
JOB = "ROPEWALK_JOB"
"""Holds a name that stays the same when a job is restarted or requeued."""


class Membership(NamedTuple):
    coordinator: str
    """Process 0's host:port."""
    count: int  # type: ignore[assignment]
    index: int  # type: ignore[assignment]
    local_count: int = 1
    """The processes that share this one's visible GPUs."""
    local_index: int = 0

    def environment(self) -> dict[str, str]:
        return {name: str(value) for name, value in zip(_NAMES, self, strict=True)}

    def own_gpus(self, environment: Environment) -> list[int] | None:
        """An even part of the visible ones; None for all."""
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        gpus = len(
            glob.glob("/dev/nvidia[0-9]*") if visible is None else re.findall("[^,]+", visible)
        )
        unused = not gpus or environment.get("JAX_PLATFORMS") == "cpu" or not has_cuda()
        bound = gpus == 1 and LAUNCHER not in environment  # by the scheduler, each to its own
        if self.local_count == 1 or unused or bound or "JAX_LOCAL_DEVICE_IDS" in environment:
            return None
        if gpus % self.local_count:
            raise UserError(
                f"{self.local_count} processes cannot share {gpus} GPUs evenly; "
                "change their number, or set JAX_PLATFORMS=cpu"
            )
        each = gpus // self.local_count
        return list(range(self.local_index * each, (self.local_index + 1) * each))


_NAMES = [
    f"ROPEWALK_{name}"
    for name in ("COORDINATOR", "PROCESSES", "PROCESS", "LOCAL_PROCESSES", "LOCAL_PROCESS")
]


def find(environment: Environment) -> Membership | None:
    """None for a process that is on its own."""

    def number(name: str, default: int | None = None) -> int:
        text = environment.get(name, str(default))
        if not text.isdecimal():
            raise UserError(f"{name} must be a whole number, not {environment.get(name)!r}")
        return int(text)

    address = environment.get(_NAMES[0])
    if _NAMES[1] in environment or _NAMES[2] in environment:
        local = number(_NAMES[3], 1), number(_NAMES[4], 0)
        found = Membership(address or "", number(_NAMES[1]), number(_NAMES[2]), *local)
    elif (count := number("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        ranks = [number(f"OMPI_COMM_WORLD_{n}") for n in ("RANK", "LOCAL_SIZE", "LOCAL_RANK")]
        if not address and ranks[1] == count:
            address = f"{LOOPBACK}:{_port(environment.get('PMIX_NAMESPACE', ''))}"
        found = Membership(address or "", count, *ranks)
    elif (count := number("SLURM_STEP_NUM_TASKS", 1)) > 1:
        nodes = number("SLURM_STEP_NUM_NODES")
        first = re.sub(r"\[(\d+)[^]]*]", r"\1", environment["SLURM_STEP_NODELIST"]).split(",")[0]
        port = _port(f"{environment['SLURM_JOB_ID']}.{environment['SLURM_STEP_ID']}")
        address = address or f"{first if nodes > 1 else LOOPBACK}:{port}"
        bound = "SLURM_GPUS_PER_TASK" in environment  # each task sees only its own
        local = (1, 0) if bound else (math.ceil(count / nodes), number("SLURM_LOCALID"))
        found = Membership(address, count, number("SLURM_PROCID"), *local)
    else:
        return None
    if not re.fullmatch(r".+:\d+", found.coordinator):
        raise UserError(f"set {_NAMES[0]} to process 0's host and a free port, as in node1:29500")
    if found.index >= found.count:
        raise UserError(f"there is no process {found.index} among {found.count}; they start at 0")
    return found


def has_cuda() -> bool:
    """Whether JAX's plug-in for it is installed."""
    return any(map(importlib.util.find_spec, ("jax_cuda13_plugin", "jax_cuda12_plugin")))


def timeout(environment: Environment) -> int:
    """The seconds without progress after which a job is taken to hang."""
    text = environment.get("ROPEWALK_TIMEOUT", "600")
    if not text.isdecimal() or not 0 < int(text) <= 10**6:
        raise UserError(f"ROPEWALK_TIMEOUT must be 1 to 1000000 seconds, not {text!r}")
    return int(text)


def _port(job: str) -> int:
    """Above those that Linux gives to outgoing connections."""
    return 61000 + zlib.crc32(job.encode()) % 4500
