"""Grouped products in plain XLA: a loop takes a tile of one group's rows at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from llm import hardware
from llm.ops.matmul import dot

ALIGNMENT = 1


@functools.partial(jax.jit, static_argnames="transposed")  # traced once for all layers
def product(x: Array, weights: Array, sizes: Array, transposed: bool) -> Array:
    equation = "RD,FD->RF" if transposed else "RF,FD->RD"

    def write(y: Array, group: Array, start: Array, inside: Array) -> Array:
        rows, old = (jax.lax.dynamic_slice_in_dim(z, start, len(inside)) for z in (x, y))
        new = dot(equation, rows, weights[group].astype(x.dtype), dtype=x.dtype)
        return jax.lax.dynamic_update_slice_in_dim(y, jnp.where(inside, new, old), start, 0)

    zeros = jnp.zeros((len(x), weights.shape[1 if transposed else 2]), x.dtype)
    return _each_tile(write, zeros, sizes, len(x))


@jax.jit
def outer(left: Array, right: Array, sizes: Array) -> Array:
    """[E, F, D]: each group's rows of `left`, transposed, times its rows of `right`."""

    def add(total: Array, group: Array, start: Array, inside: Array) -> Array:
        a, b = (jax.lax.dynamic_slice_in_dim(z, start, len(inside)) for z in (left, right))
        term = dot("RF,RD->FD", jnp.where(inside, a, 0), b)
        return jax.lax.dynamic_update_index_in_dim(total, total[group] + term, group, 0)

    return _each_tile(add, jnp.zeros((len(sizes), left.shape[1], right.shape[1])), sizes, len(left))


def _each_tile(visit: Callable[..., Array], state: Array, sizes: Array, rows: int) -> Array:
    """Calls `visit(state, group, first row, [tile, 1] whether each row is to be counted)`."""
    usual = -(-rows * 5 // (4 * len(sizes) * 16)) * 16  # holds a group of a little above the mean
    tile = min(rows, usual, 256 if hardware.on_cpu() else 2048)
    ends, tiles = sizes.cumsum(), -(-sizes // tile)
    tile_ends = tiles.cumsum()

    def step(n: Array, state: Array) -> Array:
        group = (tile_ends <= n).sum()
        first = ends[group] - sizes[group] + (n - tile_ends[group] + tiles[group]) * tile
        start = jnp.minimum(first, rows - tile)
        index = start + jnp.arange(tile)[:, None]
        return visit(state, group, start, (index >= first) & (index < ends[group]))

    return jax.lax.fori_loop(0, tile_ends[-1], step, state)
