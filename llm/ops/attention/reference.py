"""Attention as the formula reads, in quadratic memory. The other back ends must equal it."""

import jax
import jax.numpy as jnp
from jax import Array

from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.matmul import dot


def attend(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> Array:
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    logits = scoring.unbiased(dot("BTKGH,BSKH->BKGTS", grouped, k))
    if scoring.bias:
        bias = scoring.bias(mask.query_indices()[..., None] - jnp.arange(k.shape[1]))
        logits += jnp.moveaxis(bias, -1, 1).reshape(logits.shape)
    allowed = mask.dense()[:, None, None]
    weights = jax.nn.softmax(jnp.where(allowed, logits, jnp.finfo(jnp.float32).min)) * allowed
    return dot("BKGTS,BSKH->BTKGH", weights.astype(v.dtype), v).reshape(q.shape).astype(q.dtype)
