"""A kernel that has not yet run on real hardware must first match its reference there."""

import logging
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from llm import hardware
from llm.cluster import hosts

log = logging.getLogger(__name__)

TOLERANCE = 0.02
"""Of each result's largest entry. Rounding to bfloat16 gives a quarter of that."""

_verdicts: dict[Hashable, str | None] = {}


def objection(name: str, variant: Hashable, trial: Callable[[], tuple[Any, Any]]) -> str | None:
    """`trial` gives the kernel's results and the reference's. It runs once for each variant."""
    if hardware.target().platform != hardware.devices()[0].platform:
        return None  # we are compiling for devices that are not there
    if (name, variant) not in _verdicts:
        with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's trace and mesh
            found = pool.submit(_fault, trial).result()
        if fault := next(filter(None, hosts.gather(found)), None):
            log.warning("%s failed its check at start-up, so it is not used: %s", name, fault)
        _verdicts[name, variant] = fault and f"it failed its check at start-up: {fault}"
    return _verdicts[name, variant]


def error(actual: Any, expected: Any) -> float:
    """The worst over all arrays, relative to the largest expected entry. NaN counts as infinite."""

    def one(a: Any, b: Any) -> float:
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        return np.nan_to_num(abs(a - b).max() / (abs(b).max() or 1), nan=np.inf)

    return float(max(jax.tree.leaves(jax.tree.map(one, actual, expected))))


def _fault(trial: Callable[[], tuple[Any, Any]]) -> str | None:
    try:
        worst = error(*trial())
    except Exception as failure:  # of any compiler or driver
        return f"{type(failure).__name__}: {failure!s:.300}"
    return f"its results are off by {worst:.1%}" if worst > TOLERANCE else None
