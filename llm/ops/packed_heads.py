"""Keys and values in 8 or 4 bits.

A head's integers and its scale share one array of bytes, so that a cache is written, moved and
sharded in the same way whatever it holds.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8

_SCALE_BYTES = 2


def width(head_size: int, kind: str) -> int:
    return (head_size if kind == "int8" else -(-head_size // 2)) + _SCALE_BYTES


def spread(x: Float[Array, "B T N H"]) -> Array:
    """Evens out the few large features, which would set the scale. It is its own inverse."""
    size = x.shape[-1] & -x.shape[-1]
    hadamard = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    mixing = np.kron(np.eye(x.shape[-1] // size), hadamard / math.sqrt(size))
    return jnp.matmul(x, mixing.astype(np.float32), precision="highest").astype(x.dtype)


def pack(x: Float[Array, "B T K H"], size: int) -> Int8[Array, "B T K size"]:
    halved, x = size - _SCALE_BYTES < x.shape[-1], x.astype(jnp.float32)
    limit = 8 if halved else 128
    high, low = x.max(-1, keepdims=True), x.min(-1, keepdims=True)
    scale = (-jnp.where(high > -low, high, low) / limit).astype(jnp.bfloat16)
    values = jnp.round(x / jnp.where(scale == 0, 1, scale)).clip(-limit, limit - 1).astype(jnp.int8)
    if halved:
        first, second = jnp.split(jnp.pad(values, [(0, 0)] * 3 + [(0, x.shape[-1] % 2)]), 2, -1)
        values = first & 15 | second << 4
    bits = jax.lax.bitcast_convert_type(scale, jnp.int16)
    return jnp.concatenate([values, bits.astype(jnp.int8), (bits >> 8).astype(jnp.int8)], -1)


def unpack(x: Array, head_size: int, dtype: DTypeLike) -> Array:
    """Anything but bytes is left as it is."""
    if x.dtype != jnp.int8:
        return x
    values, low, high = jnp.split(x.astype(jnp.int32), [x.shape[-1] - 2, x.shape[-1] - 1], -1)
    if values.shape[-1] < head_size:
        values = jnp.concatenate([values << 28 >> 28, values >> 4], -1)[..., :head_size]
    scale = jax.lax.bitcast_convert_type(high << 24 | (low & 255) << 16, jnp.float32)
    return (values * scale).astype(dtype)
