"""The keys and values of the tokens that a model has already read."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int


class LayerCache(NamedTuple):
    keys: Float[Array, "B S K H"]
    values: Float[Array, "B S K H"]

    def write(self, keys: Array, values: Array, offsets: Int[Array, "B"]) -> "LayerCache":
        """Put [B, T, K, H] entries at each row's offset.

        Entries past the end are dropped, since a clamped write would destroy earlier ones.
        Callers make sure that those are padding.
        """
        rows = jnp.arange(len(offsets))[:, None]
        slots = offsets[:, None] + jnp.arange(keys.shape[1])
        return LayerCache(
            self.keys.at[rows, slots].set(keys, mode="drop"),
            self.values.at[rows, slots].set(values, mode="drop"),
        )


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
    def empty(cls, layers: int, shape: tuple[int, int, int, int], dtype: DTypeLike) -> Self:
        blank = [
            LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(layers)
        ]
        return cls(tuple(blank), jnp.zeros(shape[0], jnp.int32), jnp.full(shape[0], shape[1]))

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[1]
