"""Who may see whom, as structure and not as a dense array."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from llm.tokens import BRANCHES

HIDDEN = -1e30
"""The logit of a key that is not seen. It is finite, so a query that sees none gives no NaN."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """A query sees the keys of its own segment. Segment 0 is padding: its output is zero."""

    query_segments: Int[Array, "B T"]
    key_segments: Int[Array, "B S"]
    offsets: Int[Array, "B"] | None = None
    """The index among the keys of each row's first query; None in plain self-attention."""
    causal: bool = dataclasses.field(default=True, metadata={"static": True})
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    """If set, a key must be fewer than this many places from the query."""
    in_ring: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether queries and keys are in the order of `ring.dealt`."""
    branching: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether a query also sees the segment from which its own branches off."""

    def trunks(self, segments: Array) -> Array:
        return segments & -BRANCHES if self.branching else segments

    def query_indices(self) -> Int[Array, "B T"]:
        segments = self.query_segments
        offsets = 0 if self.offsets is None else self.offsets[:, None]
        return jnp.zeros_like(segments) + jnp.arange(segments.shape[1]) + offsets

    def matching_segments(self) -> Int[Array, "B T"]:
        """The queries', such that padding equals no key's."""
        return jnp.where(self.query_segments == 0, -1, self.query_segments)

    def in_reach(self, least: Array, most: Array) -> Array:
        """Whether any distance from `least` to `most` (query index minus key index) is allowed."""
        allowed = most >= 0 if self.causal else jnp.ones_like(most, bool)
        if self.window is not None:
            allowed &= (least < self.window) & (most > -self.window)
        return allowed

    def allows(
        self, segments: Array, indices: Array, key_segments: Array, key_indices: Array
    ) -> Array:
        """[B, T, S] from the segments and indices of some queries [B, T] and keys [B, S], [S]."""
        distance = indices[:, :, None] - key_indices
        own, keys = segments[:, :, None], key_segments[:, None]
        same = (own == keys) | (self.trunks(own) == keys) if self.branching else own == keys
        return same & (own != 0) & self.in_reach(distance, distance)

    def dense(self) -> Bool[Array, "B T S"]:
        keys = jnp.arange(self.key_segments.shape[1])
        return self.allows(self.query_segments, self.query_indices(), self.key_segments, keys)
