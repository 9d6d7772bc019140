"""Grouped products for TPUs, by JAX's megablox kernels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

ALIGNMENT = 1
LARGEST_TILE = 1024


def objection(dtype: Any, shape: tuple[int, ...]) -> str | None:
    suited = dtype == jnp.bfloat16 and not any(size % 128 for size in shape[1:])
    return None if suited else "it needs bfloat16, and multiples of 128"


@functools.partial(jax.jit, static_argnames="transposed")  # traced once for all layers
def product(x: Array, weights: Array, sizes: Array, transposed: bool) -> Array:
    y = gmm(
        _in_tiles(x), weights.astype(x.dtype), sizes, x.dtype, _tiling, transpose_rhs=transposed
    )
    return y[: len(x)]


@jax.jit
def outer(left: Array, right: Array, sizes: Array) -> Array:
    return tgmm(_in_tiles(left).T, _in_tiles(right), sizes, jnp.float32, _tiling)


def _in_tiles(x: Array) -> Array:
    return jnp.pad(x, [(0, -len(x) % 128), (0, 0)])


def _tiling(rows: int, inner: int, width: int) -> tuple[int, int, int]:
    return math.gcd(rows, 512), math.gcd(inner, LARGEST_TILE), math.gcd(width, 512)
