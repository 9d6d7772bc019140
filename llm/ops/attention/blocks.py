"""Which blocks of queries meet which blocks of keys."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from llm.ops.attention.mask import Mask

_LARGEST = 2**30


def padded(x: Array, block: int) -> Array:
    """[B, T, ...] in whole blocks. Zeros are also the segment of padding."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % block)] + [(0, 0)] * (x.ndim - 2))


def padded_mask(mask: Mask, query_block: int, key_block: int) -> Mask:
    segments = padded(mask.query_segments, query_block), padded(mask.key_segments, key_block)
    return Mask(*segments, mask.offsets, mask.causal, mask.window)


def classify(
    mask: Mask, query_block: int, key_block: int
) -> tuple[Bool[Array, "B T/q S/k"], Bool[Array, "B T/q S/k"]]:
    """For each pair of blocks, whether any query may see a key, and whether all see all.

    Callers reduce these at once, so XLA never stores them.
    """

    def extremes(x: Array, segments: Array, block: int, axis: int) -> tuple[Array, ...]:
        """The least and the greatest of `x` in each block, padding aside, and if there is none."""
        x, real = (y.reshape(len(x), -1, block) for y in (x, segments != 0))
        found = (
            x.min(-1, where=real, initial=_LARGEST),
            x.max(-1, where=real, initial=-_LARGEST + 1),
        )
        return tuple(jnp.expand_dims(y, axis) for y in (*found, real.all(-1)))

    queries, keys = mask.query_segments, mask.key_segments
    low, high, whole = extremes(queries, queries, query_block, 2)
    key_low, key_high, key_whole = extremes(keys, keys, key_block, 1)
    start, end, _ = extremes(mask.query_indices(), queries, query_block, 2)
    places = jnp.broadcast_to(jnp.arange(keys.shape[1]), keys.shape)
    key_start, key_end, _ = extremes(places, keys, key_block, 1)
    least, most = start - key_end, end - key_start
    live = (low <= key_high) & (high >= key_low) & mask.in_reach(least, most)
    one_segment = whole & key_whole & (low == key_high) & (high == key_low)
    return live, one_segment & mask.in_reach(least, least) & mask.in_reach(most, most)


def span(flags: Array) -> tuple[Array, Array]:
    """The shortest range(first, stop) of the last axis that holds every set flag."""
    places = jnp.broadcast_to(jnp.arange(flags.shape[-1]), flags.shape)
    stop = places.max(-1, where=flags, initial=-1) + 1
    return jnp.minimum(places.min(-1, where=flags, initial=_LARGEST), stop), stop


def run(flags: Array) -> tuple[Array, Array]:
    """The range of the set flags if they are consecutive, and otherwise an empty one."""
    first, stop = span(flags)
    return first, jnp.where(flags.sum(-1) == stop - first, stop, first)
