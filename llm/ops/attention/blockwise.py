"""Flash attention in plain XLA: linear memory on any device, forward and backward.

Each block of queries visits only the run of key blocks that it may see, so causal masks, windows,
packed documents and an unfilled cache all save work. Inside a block, batch and KV heads are one
dimension, and a KV head's G query heads are folded into its T queries: products are then few and
large, and every array has three dimensions, which XLA:CPU vectorises well.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from llm import hardware
from llm.ops.attention import blocks
from llm.ops.attention.mask import HIDDEN, Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.matmul import dot
from llm.ops.packed_heads import unpack

ATTENDED = "attended"  # the name by which rematerialisation keeps the results


def block_size() -> int:
    """A CPU wants a block's logits in its cache; an accelerator wants few, large products."""
    return 128 if hardware.on_cpu() else 512


class _Queries(NamedTuple):
    """One block of queries, or all of them stacked."""

    values: Array  # [B*K, T*G, H]
    segments: Array  # [B*K, T*G]
    indices: Array  # [B*K, T*G]
    first: Array  # the key blocks to visit are range(first, stop)
    stop: Array


def attend(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring, block: int = 0) -> Array:
    if not block and hardware.on_cpu():
        cached = mask.offsets is not None or q.shape[1] == 1  # the latter, of an encoder's output
        if q.shape[1] * q.shape[2] <= 160 and cached and k.dtype == q.dtype:
            return _attend_with_joined_heads(q, k, v, mask, scoring)
        if jax.sharding.get_abstract_mesh().empty:  # all cores share each product
            long = q.shape[1] >= 512 and k.shape[1] > 1024
            # Float32's products are slower, so the hidden corners of a block cost it more.
            block = (1024 if long else 512) // q.dtype.itemsize
    block = block or block_size()
    return _attend(block, *_padded(block, mask, q, k, v), scoring)[:, : q.shape[1]]


def _attend_with_joined_heads(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> Array:
    """All KV heads as one long head. For a few queries, the zeros cost less than a transpose."""
    heads, (rows, keys, kv_heads, _) = jnp.arange(q.shape[2]), k.shape
    owners = heads // (len(heads) // kv_heads)
    spread = jnp.where((owners[:, None] == jnp.arange(kv_heads))[..., None], q[:, :, :, None], 0)
    # Keys that are not whole blocks would be padded, and so copied, at every step.
    block = keys if keys < 256 else 64 if rows > 4 or keys % 128 else 128
    output = attend(jax.lax.collapse(spread, 3), k, v, mask, scoring, block)
    return output.reshape(spread.shape)[:, :, heads, owners]


def forward(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> tuple[Array, Array]:
    """The output, and the log of each query's softmax denominator, by which parts are merged."""
    block = block_size()
    output, (*_, log_mass) = _forward(block, *_padded(block, mask, q, k, v), scoring)
    return output[:, : q.shape[1]], _unfold(log_mass, (*output.shape[:3], 1))[:, : q.shape[1]]


def backward(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring, *rows: Array) -> tuple:
    """These keys' part of the gradients. `rows` are `forward`'s merged results and doutput."""
    block, length, keys = block_size(), q.shape[1], k.shape[1]
    q, k, v, *results, doutput, mask = _padded(block, mask, q, k, v, *rows)
    results = [_fold(x, k.shape[2], block) for x in results]
    saved = _split_queries(q, mask, k.shape[2], block), k, v, mask, scoring, *results
    dq, dk, dv, _, dscoring = _backward(block, saved, doutput)
    return dq[:, :length], dk[:, :keys], dv[:, :keys], dscoring


def _padded(block: int, mask: Mask, *arrays: Array) -> tuple:
    """The arrays and then the mask, in whole blocks."""
    sizes = (min(block, x.shape[1]) for x in (mask.query_segments, mask.key_segments))
    return *(blocks.padded(x, min(block, x.shape[1])) for x in arrays), blocks.padded_mask(
        mask, *sizes
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(block: int, q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> Array:
    return _forward(block, q, k, v, mask, scoring)[0]


@functools.partial(jax.jit, static_argnums=(0,))  # traced once for all layers
def _forward(
    block: int, q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring
) -> tuple[Array, tuple]:
    def attend_block(queries: _Queries) -> tuple[Array, Array]:
        def visit(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            output, peak, mass = state
            keys, values = (_key_block(x, j, block, q) for x in (k, v))
            products = dot("BTH,BSH->BTS", queries.values, keys)
            logits = _hide(_score(products, scoring, queries, j, mask), queries, j, mask)
            new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
            odds, decay = _exp(logits - new_peak, q.dtype), jnp.exp(peak - new_peak)
            seen = dot("BTS,BSH->BTH", odds, values)
            return (
                output * decay + seen,
                new_peak,
                mass * decay + odds.sum(-1, jnp.float32, keepdims=True),
            )

        # With the peak starting above HIDDEN, hidden keys get odds of exactly zero.
        column = jnp.zeros((*queries.segments.shape, 1))
        start = jnp.zeros(queries.values.shape), column + HIDDEN / 2, column
        output, peak, mass = jax.lax.fori_loop(queries.first, queries.stop, visit, start)
        mass = jnp.where(mass == 0, 1, mass)
        return (output / mass).astype(q.dtype), peak + jnp.log(mass)

    kv_heads = jax.eval_shape(_as_read, k, q).shape[2]
    queries = _split_queries(q, mask, kv_heads, block)
    output, log_mass = (checkpoint_name(x, ATTENDED) for x in jax.lax.map(attend_block, queries))
    return _unfold(output, q.shape), (queries, k, v, mask, scoring, output, log_mass)


@functools.partial(jax.jit, static_argnums=(0,))
def _backward(block: int, saved: tuple, doutput: Array) -> tuple:
    queries, k, v, mask, scoring, output, log_mass = saved
    stored, k, v = k.shape, _as_read(k, doutput), _as_read(v, doutput)
    shape, doutput = doutput.shape, _fold(doutput, k.shape[2], block)
    expected = (output.astype(jnp.float32) * doutput).sum(-1, keepdims=True)

    def add_block(sums: list, rows: tuple) -> tuple[list, Array]:
        queries, doutput, log_mass, expected = rows

        def visit(j: Array, state: tuple) -> tuple:
            dq, dk, dv, dscoring = state
            keys = _key_block(k, j, block, doutput)
            score = functools.partial(_score, queries=queries, j=j, mask=mask)
            logits, pull = jax.vjp(score, dot("BTH,BSH->BTS", queries.values, keys), scoring)
            weights = jnp.exp(_hide(logits, queries, j, mask) - log_mass)
            dweights = dot("BTH,BSH->BTS", doutput, _key_block(v, j, block, doutput))
            dproducts, dbias = pull(weights * (dweights - expected))
            dproducts = dproducts.astype(k.dtype)
            return (
                dq + dot("BTS,BSH->BTH", dproducts, keys),
                _add_at(dk, j, dot("BTH,BTS->BHS", queries.values, dproducts)),
                _add_at(dv, j, dot("BTH,BTS->BHS", doutput, weights.astype(v.dtype))),
                jax.tree.map(jnp.add, dscoring, dbias),
            )

        start = (jnp.zeros(doutput.shape), *sums)
        dq, *sums = jax.lax.fori_loop(queries.first, queries.stop, visit, start)
        return sums, dq.astype(k.dtype)

    # dk and dv are summed transposed, so that the smaller operand is the one to transpose.
    zeros = jnp.zeros(_fold(k, k.shape[2], block).mT.shape)
    sums = [zeros, zeros, jax.tree.map(jnp.zeros_like, scoring)]
    (*dkv, dscoring), dq = jax.lax.scan(add_block, sums, (queries, doutput, log_mass, expected))
    dk, dv = (_unfold(d.mT, stored).astype(k.dtype) for d in dkv)
    return _unfold(dq, shape), dk, dv, None, dscoring


_attend.defvjp(_forward, _backward)


def _exp(x: Array, dtype: Any) -> Array:
    """Of numbers up to 0. On a CPU, bfloat16's few bits are written directly, in half the time."""
    if dtype != jnp.bfloat16 or not hardware.on_cpu():
        return jnp.exp(x).astype(dtype)
    power = jnp.maximum(x * math.log2(math.e), -127)
    part = power - jnp.floor(power)
    bend = part * (part - 1) * (0.30450 + 0.07823 * part)  # 2**part - 1 - part, within 2e-4
    # Adding 2**16 leaves the exponent and seven rounded bits of mantissa in the lower half.
    bits = jax.lax.bitcast_convert_type(power + bend + (127 + 2**16), jnp.uint32)
    return jax.lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)


def _score(products: Array, scoring: Scoring, queries: _Queries, j: Array, mask: Mask) -> Array:
    logits = scoring.unbiased(products)
    if not scoring.bias:
        return logits
    # A bias depends on the distance alone, so a block needs one value for each diagonal.
    kv_heads, keys = len(products) // len(mask.key_segments), products.shape[2]
    heads = jax.eval_shape(scoring.bias, jnp.int32(0)).size
    size = products.shape[1] * kv_heads // heads
    farthest = queries.indices[::kv_heads, -1:] - j * keys
    line = scoring.bias(farthest - jnp.arange(size + keys)).mT
    # Repeated with a period one longer than a row, the line moves one place on in each row.
    rows = jnp.tile(line, size)[..., :-size].reshape(len(line), heads, size, -1)[..., size - 1 :]
    return logits + rows.reshape(len(products), -1, size, keys).swapaxes(1, 2).reshape(logits.shape)


def _hide(logits: Array, queries: _Queries, j: Array, mask: Mask) -> Array:
    size = logits.shape[2]
    segments = jax.lax.dynamic_slice_in_dim(mask.key_segments, j * size, size, axis=1)
    segments = jnp.repeat(segments, len(logits) // len(segments), axis=0)
    allowed = mask.allows(queries.segments, queries.indices, segments, j * size + jnp.arange(size))
    return jnp.where(allowed, logits, HIDDEN)


def _key_block(x: Array, j: Array, block: int, queries: Array) -> Array:
    """Block `j` of [B, S, K, H] as [B*K, S, H]. The rest of a cache is never touched."""
    size = min(block, x.shape[1])
    x = _as_read(jax.lax.dynamic_slice_in_dim(x, j * size, size, axis=1), queries)
    return _fold(x, x.shape[2], block)[0]


def _as_read(x: Array, queries: Array) -> Array:
    """Unpacked, in heads as long as the queries'. Reshaping a whole cache makes XLA copy it."""
    size = queries.shape[-1]
    return unpack(x, size, queries.dtype).reshape(*x.shape[:2], -1, size)


def _add_at(stack: Array, j: Array, term: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(stack, stack[j] + term, j, axis=0)


def _split_queries(q: Array, mask: Mask, kv_heads: int, block: int) -> _Queries:
    indices = mask.query_indices()

    def for_each_head(x: Array) -> Array:
        return _fold(jnp.broadcast_to(x[..., None, None], (*q.shape[:3], 1)), kv_heads, block)[
            ..., 0
        ]

    segments = mask.query_segments
    size, key_size = (min(block, x.shape[1]) for x in (q, mask.key_segments))
    first, stop, *_ = jnp.unstack(blocks.ranges(mask, size, key_size), axis=-1)
    ranges = jnp.where(first < stop, first, stop.max(0)).min(0), stop.max(0)  # over the rows
    values = _fold(q, kv_heads, block)
    return _Queries(values, for_each_head(segments), for_each_head(indices), *ranges)


def _fold(x: Array, kv_heads: int, block: int) -> Array:
    """[B, T, N, H] to [blocks, B*K, T*G, H]."""
    rows, length, heads, head_size = x.shape
    size = min(block, length)
    x = x.reshape(rows, length // size, size, kv_heads, heads // kv_heads, head_size)
    return x.transpose(1, 0, 3, 2, 4, 5).reshape(length // size, rows * kv_heads, -1, head_size)


def _unfold(x: Array, shape: tuple[int, ...]) -> Array:
    rows, length, _, _ = shape
    x = x.reshape(len(x), rows, x.shape[1] // rows, length // len(x), -1)
    return x.transpose(1, 0, 3, 2, 4).reshape(shape)
