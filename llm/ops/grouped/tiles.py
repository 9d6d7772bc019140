"""Grouped products in plain XLA: a loop takes a tile of one group's rows at a time."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from llm import hardware
from llm.ops.matmul import dot

ALIGNMENT = 1


@functools.partial(jax.jit, static_argnames="transposed")  # traced once for all layers
def product(x: Array, weights: Array, sizes: Array, transposed: bool) -> Array:
    equation, tile = "RD,FD->RF" if transposed else "RF,FD->RD", _tile(len(x), len(sizes))
    ends = sizes.cumsum()

    def add_group(group: Array, y: Array) -> Array:
        def write(n: Array, y: Array) -> Array:
            start, inside = _window(
                len(x), tile, ends[group] - sizes[group] + n * tile, ends[group]
            )
            rows, old = (jax.lax.dynamic_slice_in_dim(z, start, tile) for z in (x, y))
            new = dot(equation, rows, weights[group].astype(x.dtype), dtype=x.dtype)
            return jax.lax.dynamic_update_slice_in_dim(y, jnp.where(inside, new, old), start, 0)

        return jax.lax.fori_loop(0, -(-sizes[group] // tile), write, y)

    zeros = jnp.zeros((len(x), weights.shape[1 if transposed else 2]), x.dtype)
    return jax.lax.fori_loop(0, len(sizes), add_group, zeros)


@jax.jit
def outer(left: Array, right: Array, sizes: Array) -> Array:
    """[E, F, D]: each group's rows of `left`, transposed, times its rows of `right`."""
    tile = _tile(len(left), len(sizes))

    def of_group(bounds: tuple[Array, Array]) -> Array:
        size, end = bounds

        def term(n: Array | int) -> Array:
            start, inside = _window(len(left), tile, end - size + n * tile, end)
            a, b = (jax.lax.dynamic_slice_in_dim(z, start, tile) for z in (left, right))
            return dot("RF,RD->FD", jnp.where(inside, a, 0), b)

        return jax.lax.fori_loop(1, -(-size // tile), lambda n, total: total + term(n), term(0))

    return jax.lax.map(of_group, (sizes, sizes.cumsum()))


def _tile(rows: int, groups: int) -> int:
    usual = -(-rows * 5 // (4 * groups * 16)) * 16  # holds a group of a little above the mean
    return min(rows, usual, 512 if hardware.on_cpu() else 2048)


def _window(rows: int, tile: int, first: Array, end: Array) -> tuple[Array, Array]:
    """Where a tile that holds row `first` starts, and [tile, 1] which of its rows are wanted."""
    start = jnp.minimum(first, rows - tile)
    index = start + jnp.arange(tile)[:, None]
    return start, (index >= first) & (index < end)
