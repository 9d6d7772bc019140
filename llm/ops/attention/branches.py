"""Rows in which replies share a prompt, for a kernel that knows only plain segments.

Each query attends once to its own segment and once to its trunk, and the two are merged.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring


def merged(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """The output and log denominator over two sets of keys, from those over each."""
    log_mass = jnp.logaddexp(first[1], second[1])
    return sum(output * jnp.exp(part - log_mass) for output, part in (first, second)), log_mass  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True)
class InTwoPasses:
    backend: Any

    def forward(
        self, q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring
    ) -> tuple[Array, Array]:
        parts = (self.backend.forward(q, k, v, each, scoring) for each in _plain(mask))
        output, log_mass = merged(*parts)
        return output.astype(q.dtype), log_mass

    def backward(
        self, q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring, *rows: Array
    ) -> tuple:
        parts = (self.backend.backward(q, k, v, each, scoring, *rows) for each in _plain(mask))
        return jax.tree.map(jnp.add, *parts)


def _plain(mask: Mask) -> tuple[Mask, Mask]:
    own, trunks = dataclasses.replace(mask, branching=False), mask.trunks(mask.query_segments)
    trunks = jnp.where(trunks == mask.query_segments, 0, trunks)
    return own, dataclasses.replace(own, query_segments=trunks)
