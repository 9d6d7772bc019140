"""The back end for Hopper GPUs. It lays the work out for `kernels`."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from llm.ops import mosaic
from llm.ops.attention import blocks
from llm.ops.attention.hopper import kernels
from llm.ops.attention.hopper.kernels import BACKWARD_BLOCK, Places, Saved, forward_block
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.mosaic import ROWS
from llm.ops.positions import SlopeBias

_BLOCK = 2 * ROWS
_DECODE_BLOCKS = 264  # of threads: two for each processor of an H100
_LEAST_KEYS = 5 * _BLOCK  # of the capacity for each of them, to repay starting a pipeline


def objection(q: Array, k: Array, mask: Mask, scoring: Scoring) -> str | None:
    if reason := mosaic.objection(q.dtype):
        return reason
    if q.shape[3] not in (64, 128):
        return "it needs a head size of 64 or 128"
    if q.shape[3] == 128 and scoring.bias and scoring.cap:
        return "it has too few registers for both a bias and a soft cap at this head size"
    return None if isinstance(scoring.bias, SlopeBias | None) else "it takes no table of biases"


def is_short(q: Array, k: Array) -> bool:
    """Whether all the queries of a KV head fit into one worker's rows, as in decoding."""
    return q.shape[1] * q.shape[2] // k.shape[2] <= ROWS


@jax.jit  # traced once for all layers
def forward(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> tuple[Array, Array]:
    k, v, length = blocks.padded(k, _BLOCK), blocks.padded(v, _BLOCK), q.shape[1]
    if is_short(q, k):
        return _split_keys(q, k, v, blocks.padded_mask(mask, 1, _BLOCK), scoring)
    q, mask = blocks.padded(q, _BLOCK), blocks.padded_mask(mask, _BLOCK, _BLOCK)
    places = _places(mask, scoring, blocks.ranges(mask, _BLOCK, forward_block(scoring)))
    output, log_mass = kernels.forward(q, k, v, places, mask, scoring, workers=2)
    return output[:, :length], log_mass.mT[:, :length, :, None]


@jax.jit
def backward(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring, *rows: Array) -> tuple:
    length, keys, mask = q.shape[1], k.shape[1], blocks.padded_mask(mask, _BLOCK, _BLOCK)
    q, k, v, output, log_mass, doutput = (blocks.padded(x, _BLOCK) for x in (q, k, v, *rows))
    expected = (output.astype(jnp.float32) * doutput).sum(-1)
    saved = Saved(q, k, v, doutput, log_mass[..., 0].mT * math.log2(math.e), expected.mT)
    places = _places(mask, scoring, blocks.ranges(mask, _BLOCK, BACKWARD_BLOCK))
    dq = kernels.query_gradient(saved, places, mask, scoring)
    places = _places(mask, scoring, blocks.ranges(mask, BACKWARD_BLOCK, _BLOCK, of_keys=True))
    dk, dv = kernels.key_gradients(saved, places, mask, scoring)
    return dq[:, :length], dk[:, :keys], dv[:, :keys], jax.tree.map(jnp.zeros_like, scoring)


def _places(mask: Mask, scoring: Scoring, ranges: Array) -> Places:
    segments = mask.matching_segments()
    slopes = None
    if isinstance(scoring.bias, SlopeBias):
        slopes = jnp.repeat(scoring.bias.slopes.T, segments.shape[1], axis=1)
    return Places(ranges, segments, mask.query_indices(), mask.key_segments, slopes)


def _split_keys(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> tuple[Array, Array]:
    """A few queries would leave most of the chip idle, so copies of them share out the keys.

    A KV head's query heads become rows, so that its keys are read once.
    """
    (batch, length, heads, _), kv_heads = q.shape, k.shape[2]
    group = heads // kv_heads
    parts = min(pl.cdiv(k.shape[1], _LEAST_KEYS), pl.cdiv(_DECODE_BLOCKS, batch * kv_heads))

    def fold(x: Array) -> Array:
        """[B, T, N, R] to [B, parts * ROWS, K, R]."""
        x = x.reshape(len(x), length, kv_heads, group, -1).swapaxes(2, 3)
        return jnp.tile(blocks.padded(jax.lax.collapse(x, 1, 3), ROWS), (1, parts, 1, 1))

    def unfold(x: Array) -> Array:
        """[B, parts * ROWS, K, R] to [parts, B, T, N, R]."""
        x = x.reshape(batch, parts, ROWS, kv_heads, -1)[:, :, : length * group]
        x = x.reshape(batch, parts, length, group, kv_heads, -1).transpose(1, 0, 2, 4, 3, 5)
        return jax.lax.collapse(x, 3, 5)

    def of_heads(x: Array) -> Array:
        return fold(jnp.broadcast_to(x[..., None], (len(x), length, heads, 1)))[..., 0]

    whole = _places(mask, scoring, blocks.ranges(mask, length, forward_block(scoring)))
    first, stop, *unmasked = jnp.moveaxis(whole.ranges, -1, 0)
    cuts = first + (stop - first) * jnp.arange(parts + 1) // parts
    places = Places(
        jnp.stack(jnp.broadcast_arrays(cuts[:, :-1], cuts[:, 1:], *unmasked), -1),
        of_heads(whole.segments[..., None])[..., 0],
        of_heads(whole.indices[..., None])[..., 0],
        mask.key_segments,
        None if whole.slopes is None else of_heads(whole.slopes.T[None])[0].T,
    )
    outputs, log_masses = kernels.forward(fold(q), k, v, places, mask, scoring, workers=1)
    outputs, log_masses = unfold(outputs), unfold(log_masses.mT[..., None])
    log_mass = jax.nn.logsumexp(log_masses, axis=0)
    return (outputs * jnp.exp(log_masses - log_mass)).sum(0).astype(q.dtype), log_mass
