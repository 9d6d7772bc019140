"""A kernel that has not yet run on real hardware must first match its reference there."""

import logging
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from llm import hardware
from llm.cluster import hosts
from llm.errors import UserError

log = logging.getLogger(__name__)

SWITCH = "ROPEWALK_KERNELS"
TOLERANCE = 0.02
"""Of each result's largest entry. Rounding to bfloat16 gives a quarter of that."""

_verdicts: dict[tuple[str, Hashable], str | None] = {}


def objection(name: str, variant: Hashable, trial: Callable[[], tuple[Any, Any]]) -> str | None:
    """`trial` gives the kernel's results and the reference's. It runs once for each variant."""
    if os.environ.get(SWITCH) == "off":
        return f"{SWITCH} is off"
    if hardware.target().device_kind != hardware.devices()[0].device_kind:
        return None  # we are compiling for devices that are not there
    if (name, variant) not in _verdicts:
        log.info("checking %s against the reference", name)
        found = _run(name, trial)
        if fault := next(filter(None, hosts.gather(found)), None):
            log.warning("%s failed its check at start-up, so it is not used: %s", name, fault)
        _verdicts[name, variant] = fault and f"it failed its check at start-up: {fault}"
    return _verdicts[name, variant]


def failures() -> list[str]:
    return [f"{name}: {verdict}" for (name, _), verdict in _verdicts.items() if verdict]


def error(actual: Any, expected: Any) -> float:
    """The worst over all arrays, relative to the largest expected entry. NaN counts as infinite."""

    def one(a: Any, b: Any) -> float:
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        return np.nan_to_num(abs(a - b).max() / (abs(b).max() or 1), nan=np.inf)

    return float(max(jax.tree.leaves(jax.tree.map(one, actual, expected))))


def _run(name: str, trial: Callable[[], tuple[Any, Any]]) -> str | None:
    """In a new thread, which is outside the caller's trace and mesh, and can be given up."""
    outcome = []

    def check() -> None:
        fault = _fault(trial)
        jax.block_until_ready(jax.numpy.arange(2) + 1)  # a bad address takes the device with it
        outcome.append(fault)

    thread = threading.Thread(target=check, daemon=True)
    thread.start()
    thread.join(hosts.timeout())
    if not outcome:
        raise UserError(f"{name} hung or broke the device in its check; set {SWITCH}=off")
    return outcome[0]


def _fault(trial: Callable[[], tuple[Any, Any]]) -> str | None:
    try:
        worst = error(*trial())
    except Exception as failure:  # of any compiler or driver
        return f"{type(failure).__name__}: {failure!s:.300}"
    return f"its results are off by {worst:.1%}" if worst > TOLERANCE else None
