"""cuDNN's fused attention. JAX's public call takes packed rows only as a dense mask."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from llm import hardware
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring

MAX_LENGTH = 8192  # where the mask takes 128 MiB a row


def objection(q: Array, k: Array, mask: Mask, scoring: Scoring) -> str | None:
    """Why this back end cannot take the call, if it cannot."""
    _, length, _, head_size = q.shape
    device = hardware.devices()[0]
    if (
        device.platform != "gpu"
        or "NVIDIA" not in device.device_kind
        or not hardware.has_bfloat16()
    ):
        return "it needs an NVIDIA GPU of the Ampere generation or later"
    if q.dtype != jnp.bfloat16:
        return "it needs dtype bfloat16"
    if head_size % 8 or head_size > 128:
        return "it needs a head size that is a multiple of 8, up to 128"
    if mask.offsets is not None or k.shape[1] != length:
        return "it needs as many keys as queries, and no KV cache"
    if scoring.bias or scoring.cap:
        return "it takes no position bias or soft cap"
    if length % 2 or length > MAX_LENGTH:
        return f"it needs an even length, up to {MAX_LENGTH}"
    return None


def attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    scoring: Scoring,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Array:
    allowed = mask.dense()
    sighted = allowed.any(-1, keepdims=True)
    # A query that sees nothing is shown itself, to keep its softmax finite.
    allowed |= ~sighted & jnp.eye(q.shape[1], dtype=bool)
    output = jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=allowed[:, None],
        scale=scoring.scale,
        is_causal=mask.causal,  # lets cuDNN skip the upper half
        implementation=implementation,
    )
    return jnp.where(sighted[..., None], output, 0)
