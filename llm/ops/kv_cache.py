"""The keys and values of the tokens that a model has already read."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from llm.ops import packed_heads
from llm.sharding import axes_of, on_each_shard, place


class LayerCache(NamedTuple):
    keys: Float[Array, "B S K H"]
    values: Float[Array, "B S K H"]

    def write(self, keys: Array, values: Array, offsets: Int[Array, "B"]) -> LayerCache:
        """Put [B, T, K, H] entries at each row's offset.

        Entries past the end are dropped, since a clamped write would destroy earlier ones.
        Callers make sure that those are padding.
        """
        split = axes_of("S", self.keys.shape[1])

        def put(cache: Array, entries: Array, offsets: Array) -> Array:
            size = cache.shape[1]
            first = jax.lax.axis_index(split) * size if split else 0
            slots = offsets[:, None] - first + jnp.arange(entries.shape[1])
            at = cache.at[jnp.arange(len(offsets))[:, None], slots]
            return at.set(entries, mode="drop", wrap_negative_indices=False)

        write = on_each_shard(put, ["BSK", "BRK", "B"], "BSK")
        return LayerCache(write(self.keys, keys, offsets), write(self.values, values, offsets))


class Cache(NamedTuple):
    layers: tuple[LayerCache, ...]
    lengths: Int[Array, "B"]
    """How many slots of each row are filled. Lowering a length forgets the tokens after it."""
    final_lengths: Int[Array, "B"]
    """What each row will grow to. A RoPE scaling that depends on it so never leaves stale keys."""
    memory: tuple[LayerCache, ...] = ()
    """Each layer's keys and values of an encoder's output."""
    memory_segments: Int[Array, "B S"] | None = None

    @classmethod
    def empty(
        cls,
        layers: int,
        shape: tuple[int, int, int, int],
        dtype: DTypeLike,
        source_length: int = 0,
        kind: str | None = None,
    ) -> Self:
        """`kind` quantizes it, but for an encoder's output."""
        rows, capacity, heads, size = shape

        def blank(
            length: int, size: int = size, dtype: DTypeLike = dtype
        ) -> tuple[LayerCache, ...]:
            zeros = place(jnp.zeros((rows, length, heads, size), dtype), "BSK")
            return (LayerCache(zeros, zeros),) * layers

        own = blank(capacity, packed_heads.width(size, kind), jnp.int8) if kind else blank(capacity)
        cache = cls(own, jnp.zeros(rows, jnp.int32), jnp.full(rows, capacity))
        if not source_length:
            return cache
        segments = place(jnp.zeros((rows, source_length), jnp.int32), "BS")
        return cache._replace(memory=blank(source_length), memory_segments=segments)

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[1]
