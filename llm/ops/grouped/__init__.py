"""Products in which each group of consecutive rows has a matrix of its own.

`jax.lax.ragged_dot` multiplies every row by every matrix on a CPU, and by default on a GPU. With
these back ends the work follows the rows, and the matrix of an empty group is not read.

A back end is a module with `product` and `outer`. Sizes must be multiples of its `ALIGNMENT`, and
the rows after the last group may come out as anything.
"""

import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from llm import hardware
from llm.ops import trust
from llm.ops.grouped import tiles
from llm.ops.quantized import Quantized

_KERNELS = {"gpu": "hopper", "tpu": "megablox"}


def choose(dtype: Any, shape: tuple[int, ...]) -> Any:
    """The fastest back end for weights of this shape."""
    if name := _KERNELS.get(hardware.target().platform):
        backend = importlib.import_module(f"{__name__}.{name}")  # Pallas is slow to import
        tiles_of = (math.gcd(size, backend.LARGEST_TILE) for size in shape[1:])
        widths = tuple(tile * (5 if tile <= 256 else 1) for tile in tiles_of)  # tiled alike
        trial = functools.partial(compare, backend, *widths)
        if not (
            backend.objection(dtype, shape) or trust.objection(f"{name} experts", widths, trial)
        ):
            return backend
    return tiles


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def grouped_matmul(
    backend: Any,
    transposed: bool,
    x: Float[Array, "R _"],
    weights: Float[Array, "E F D"],
    sizes: Int[Array, "E"],
) -> Float[Array, "R _"]:
    """From F to D, or from D to F if `transposed`."""
    return backend.product(x, weights, sizes, transposed=transposed)


def _forward(backend: Any, transposed: bool, *operands: Array) -> tuple[Array, tuple]:
    return backend.product(*operands, transposed=transposed), operands


def _backward(backend: Any, transposed: bool, saved: tuple, dy: Array) -> tuple:
    x, weights, sizes = saved
    if isinstance(weights, Quantized):  # with the inputs first, whichever way they are used
        weights, dy = jax.lax.optimization_barrier((weights, dy))
        matrices = jax.vmap(lambda each: each.matrix(x.dtype))(weights)
        return backend.product(dy, matrices, sizes, transposed=True), None, None
    dweights = backend.outer(dy, x, sizes) if transposed else backend.outer(x, dy, sizes)
    dx = backend.product(dy, weights, sizes, transposed=not transposed)
    return dx, dweights.astype(weights.dtype), None


grouped_matmul.defvjp(_forward, _backward)


def compare(backend: Any, inner: int, width: int) -> tuple[Any, Any]:
    """A back end's results and NumPy's, on uneven groups, one of them empty."""
    random, used = np.random.default_rng(0), 896
    sizes = np.int32([128, 0, 640, 128] if backend.ALIGNMENT > 1 else [3, 0, 700, 193])
    shapes = (1024, width), (4, inner, width), (1024, inner)
    x, weights, dy = (jnp.asarray(random.normal(size=shape), jnp.bfloat16) for shape in shapes)
    multiply = functools.partial(grouped_matmul, backend, True, sizes=sizes)
    y, pull = jax.vjp(multiply, x, weights.astype(jnp.float32))
    dx, dweights = pull(dy)
    xs, dys = (
        np.split(np.asarray(rows[:used], np.float32), sizes.cumsum()[:-1]) for rows in (x, dy)
    )
    groups = list(zip(xs, np.asarray(weights, np.float32), dys, strict=True))
    return (y[:used], dx[:used], dweights), (
        np.vstack([x @ w.T for x, w, _ in groups]),
        np.vstack([dy @ w for _, w, dy in groups]),
        np.stack([dy.T @ x for x, _, dy in groups]),
    )
