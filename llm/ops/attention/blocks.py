"""Which blocks of queries meet which blocks of keys."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from llm.ops.attention.mask import Mask

_LARGEST = 2**29
_AT_ONCE = 128  # blocks that are compared with all of the other side's, so memory stays linear


def padded(x: Array, block: int) -> Array:
    """[B, T, ...] in whole blocks. Zeros are also the segment of padding."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % block)] + [(0, 0)] * (x.ndim - 2))


def padded_mask(mask: Mask, query_block: int, key_block: int) -> Mask:
    queries, keys = padded(mask.query_segments, query_block), padded(mask.key_segments, key_block)
    return dataclasses.replace(mask, query_segments=queries, key_segments=keys)


def ranges(
    mask: Mask, query_block: int, key_block: int, of_keys: bool = False
) -> Int[Array, "B blocks 4"]:
    """For each block of queries, or of keys, two ranges (first, stop) of the other side's blocks.

    The first holds all that it may meet. In the second, every query sees every key.
    """
    queries, keys = _summaries(mask, query_block, key_block)

    def of_block(own: _Summary) -> Array:
        own = jax.tree.map(lambda x: x[:, None], own)
        live, unmasked = _meet(mask, queries, own) if of_keys else _meet(mask, own, keys)
        first, stop = span(unmasked)
        unbroken = unmasked.sum(-1) == stop - first
        return jnp.stack([*span(live), first, jnp.where(unbroken, stop, first)], -1)

    by_block = jax.tree.map(jnp.transpose, keys if of_keys else queries)
    return jax.lax.map(of_block, by_block, batch_size=_AT_ONCE).swapaxes(0, 1)


def table(mask: Mask, block: int) -> Bool[Array, "B T/block S/block"]:
    """Whether any query of a block may see a key of another."""
    queries, keys = _summaries(mask, block, block)
    pairs = jax.tree.map(lambda x: x[..., None], queries), jax.tree.map(lambda x: x[:, None], keys)
    return _meet(mask, *pairs)[0]


def span(flags: Array) -> tuple[Array, Array]:
    """The shortest range(first, stop) of the last axis that holds every set flag."""
    places = jnp.broadcast_to(jnp.arange(flags.shape[-1]), flags.shape)
    stop = places.max(-1, where=flags, initial=-1) + 1
    return jnp.minimum(places.min(-1, where=flags, initial=_LARGEST), stop), stop


class _Summary(NamedTuple):
    """Each block's least and greatest segment and index, padding aside, and if it has none."""

    low: Array
    high: Array
    start: Array
    end: Array
    whole: Array

    @classmethod
    def of(cls, segments: Array, indices: Array, block: int) -> Self:
        real = segments.reshape(len(segments), -1, block) != 0

        def extremes(x: Array) -> tuple[Array, Array]:
            x = jnp.broadcast_to(x, segments.shape).reshape(real.shape)
            return x.min(-1, where=real, initial=_LARGEST), x.max(-1, where=real, initial=-_LARGEST)

        return cls(*extremes(segments), *extremes(indices), real.all(-1))


def _summaries(mask: Mask, query_block: int, key_block: int) -> tuple[_Summary, _Summary]:
    keys = _Summary.of(mask.key_segments, jnp.arange(mask.key_segments.shape[1]), key_block)
    return _Summary.of(mask.query_segments, mask.query_indices(), query_block), keys


def _meet(mask: Mask, queries: _Summary, keys: _Summary) -> tuple[Array, Array]:
    """Whether any query may see a key, and whether all see all."""
    least, most = queries.start - keys.end, queries.end - keys.start
    related = (mask.trunks(queries.low) <= keys.high) & (queries.high >= keys.low)
    live = related & mask.in_reach(least, most)
    same = queries.whole & keys.whole & (queries.low == keys.high) & (queries.high == keys.low)
    return live, same & mask.in_reach(least, least) & mask.in_reach(most, most)
