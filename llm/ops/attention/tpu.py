"""The back end for TPUs: JAX's splash attention, and a kernel of our own for decoding.

Splash's public calls fix their tables of blocks while tracing. We hand its kernels tables that are
made on the device, so that they skip other documents and follow a cache's or a ring's offsets.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from llm import hardware
from llm.ops.attention import blocks
from llm.ops.attention.mask import HIDDEN, Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.matmul import dot

splash: Any = splash_attention_kernel

_LANES = 128
_DECODE_KEYS = 2048  # over all KV heads in one step, whose logits must fit into vector memory
_MOST_BLOCKS = 256  # along a side of a table, which must fit into scalar memory


def objection(q: Array, k: Array, mask: Mask, scoring: Scoring) -> str | None:
    if hardware.target().platform != "tpu":
        return "it needs a TPU"
    if q.dtype != jnp.bfloat16:
        return "it needs dtype bfloat16"
    if q.shape[3] % 64:
        return "it needs a head size that is a multiple of 64"
    if not is_short(q, k) and max(q.shape[1], k.shape[1]) > _MOST_BLOCKS * 512:
        return f"it takes up to {_MOST_BLOCKS * 512} tokens on a device"
    return "it takes no position bias" if scoring.bias else None


def is_short(q: Array, k: Array) -> bool:
    return q.shape[1] <= 16 and q.shape[1] * q.shape[2] <= 128


@jax.jit  # traced once for all layers
def forward(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> tuple[Array, Array]:
    if is_short(q, k):
        return _decode(q, k, v, mask, scoring)

    def one_row(tables: tuple, segments: Any, arrays: list[Array], **settings: Any) -> tuple:
        output, (log_mass,) = splash._splash_attention_forward(
            tables[0], *arrays, segments, None, save_residuals=True, **settings
        )
        return output, log_mass[..., None]

    output, log_mass = (x[:, : q.shape[1]] for x in _each_row(one_row, mask, scoring, q, k, v))
    sighted = log_mass > HIDDEN / 2
    return jnp.where(sighted, output, 0), jnp.where(sighted, log_mass, HIDDEN / 2)


@jax.jit
def backward(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring, *rows: Array) -> tuple:
    def one_row(tables: tuple, segments: Any, arrays: list[Array], **settings: Any) -> tuple:
        *inputs, output, log_mass, doutput = arrays
        saved = (*inputs, segments, None, output, log_mass[..., 0], *tables)
        return splash._splash_attention_bwd(
            False, res=saved, do=doutput, interpret=False, **settings
        )[3:6]

    dq, dk, dv = _each_row(one_row, mask, scoring, q, k, v, *rows)
    dq = (dq[:, : q.shape[1]].astype(jnp.float32) * scoring.scale).astype(q.dtype)
    return dq, dk[:, : k.shape[1]], dv[:, : k.shape[1]], scoring


def _each_row(call: Callable, mask: Mask, scoring: Scoring, q: Array, *others: Array) -> tuple:
    """Splash takes one row at a time, as [N, T, H] with its queries already scaled."""
    size = min(512, pl.cdiv(min(q.shape[1], others[0].shape[1]), _LANES) * _LANES)
    mask = blocks.padded_mask(mask, size, size)
    arrays = (q.astype(jnp.float32) * scoring.scale).astype(q.dtype), *others
    names = ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")

    def table(live: Array, indices: Any, axis: int) -> MaskInfo:
        """A step that is skipped names a block that is needed, so nothing is fetched for it."""
        first, stop = (jnp.expand_dims(x, axis) for x in blocks.span(jnp.moveaxis(live, axis, -1)))
        steps = jax.lax.broadcasted_iota(jnp.int32, live.shape, axis)
        fetched = steps.clip(first, jnp.maximum(stop - 1, first))
        return MaskInfo(
            fetched[None].astype(jnp.int16), None, live[None].astype(jnp.int8), None, indices
        )

    def one_row(row: tuple) -> tuple:
        live, indices, segments, arrays = row
        return call(
            (table(live, indices, 1), table(live, indices, 0)),
            segments,
            [x.swapaxes(0, 1) for x in arrays],
            mask_value=HIDDEN,
            is_mqa=False,
            block_sizes=splash.BlockSizes(**{f"block_{name}": size for name in names}),
            residual_checkpoint_name=None,
            mask_function=lambda queries, keys: mask.in_reach(queries - keys, queries - keys),
            attn_logits_soft_cap=scoring.cap,
        )

    segments = splash.SegmentIds(mask.matching_segments(), mask.key_segments)
    live = blocks.table(mask, size)
    rows = live, mask.query_indices(), segments, [blocks.padded(x, size) for x in arrays]
    return tuple(x.swapaxes(1, 2) for x in jax.lax.map(one_row, rows))


def _decode(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> tuple[Array, Array]:
    """Reads each row's filled cache once, as it lies.

    Every query head meets the keys of every KV head, and the wrong pairs are masked. The matrix
    unit has time to spare, and the cache needs no transposing.
    """
    (batch, length, heads, size), kv_heads = q.shape, k.shape[2]
    fitting = 1 << max(0, (_DECODE_KEYS // kv_heads).bit_length() - 1)
    block = max(min(fitting, 512), _LANES // math.gcd(kv_heads, _LANES))
    mask = blocks.padded_mask(mask, 1, block)
    first, stop, *_ = blocks.ranges(mask, length, block)[:, 0].T

    def labels(segments: Array, indices: Array, owners: Array) -> Array:
        """[B, 3, tokens * heads]."""
        parts = jnp.broadcast_arrays(segments[..., None], indices[..., None], owners)
        return jnp.stack(parts, 1).reshape(batch, 3, -1)

    keys = mask.key_segments
    of_queries = labels(
        mask.matching_segments(), mask.query_indices(), jnp.arange(heads) * kv_heads // heads
    )
    of_keys = labels(keys, jnp.arange(keys.shape[1]), jnp.arange(kv_heads))

    def needed(row: Array, j: Array, first: Any, stop: Any) -> Array:
        return jnp.maximum(jnp.minimum(first[row] + j, stop[row] - 1), 0)

    def own(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, length * heads, columns), lambda row, *_: (row, 0, 0))

    cache = pl.BlockSpec(
        (None, block * kv_heads, size), lambda row, *at: (row, needed(row, *at), 0)
    )
    cache_labels = pl.BlockSpec(
        (None, 3, block * kv_heads), lambda row, *at: (row, 0, needed(row, *at))
    )
    total, peak, mass = pl.pallas_call(
        functools.partial(_decode_kernel, mask, scoring),
        [jax.ShapeDtypeStruct((batch, length * heads, n), jnp.float32) for n in (size, 1, 1)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(batch, keys.shape[1] // block),
            in_specs=[own(3), cache_labels, own(size), cache, cache],
            out_specs=[own(size), own(1), own(1)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
    )(
        first,
        stop,
        of_queries.mT,
        of_keys,
        *(jax.lax.collapse(x, 1, 3) for x in (q, blocks.padded(k, block), blocks.padded(v, block))),
    )
    mass = jnp.where(mass == 0, 1, mass)
    log_mass = (peak + jnp.log(mass)).reshape(batch, length, heads, 1)
    return (total / mass).reshape(q.shape).astype(q.dtype), log_mass


def _decode_kernel(mask: Mask, scoring: Scoring, first: Any, stop: Any, *refs: Any) -> None:
    of_queries, of_keys, q, k, v, total, peak, mass = refs
    row, j = pl.program_id(0), pl.program_id(1)

    @pl.when(j == 0)
    def _() -> None:
        for ref, value in ((total, 0), (peak, HIDDEN / 2), (mass, 0)):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    @pl.when(first[row] + j < stop[row])
    def _() -> None:
        segments, distances, owners = (
            of_queries[:, n : n + 1] - of_keys[n : n + 1] for n in range(3)
        )
        allowed = (segments == 0) & (owners == 0) & mask.in_reach(distances, distances)
        logits = jnp.where(allowed, scoring.unbiased(dot("TH,SH->TS", q[...], k[...])), HIDDEN)
        new_peak = jnp.maximum(peak[...], logits.max(1, keepdims=True))
        odds, decay = jnp.exp(logits - new_peak), jnp.exp(peak[...] - new_peak)
        total[...] = total[...] * decay + dot("TS,SH->TH", odds.astype(v.dtype), v[...])
        peak[...], mass[...] = new_peak, mass[...] * decay + odds.sum(1, keepdims=True)
