"""Attention as the formula reads, in quadratic memory. The other back ends must equal it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.matmul import dot


def attend(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> Array:
    shares = weights(q, k, mask, scoring).astype(v.dtype)
    return dot("BKGTS,BSKH->BTKGH", shares, v).reshape(q.shape).astype(q.dtype)


def weights(q: Array, k: Array, mask: Mask, scoring: Scoring) -> Float[Array, "B K G T S"]:
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    logits = scoring.unbiased(dot("BTKGH,BSKH->BKGTS", grouped, k))
    if scoring.bias:
        bias = scoring.bias(mask.query_indices()[..., None] - jnp.arange(k.shape[1]))
        logits += jnp.moveaxis(bias, -1, 1).reshape(logits.shape)
    allowed = mask.dense()[:, None, None]
    return jax.nn.softmax(jnp.where(allowed, logits, jnp.finfo(jnp.float32).min)) * allowed
