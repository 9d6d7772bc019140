"""Grouped products in plain XLA: loops take a tile of one group's rows at a time.

Most rows go in large tiles, and the rest of a group in small ones, so that little is padding.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from llm import hardware
from llm.ops.matmul import dot, rows_times
from llm.ops.quantized import Quantized

ALIGNMENT = 1


@functools.partial(jax.jit, static_argnames="transposed")  # traced once for all layers
def product(x: Array, weights: Array | Quantized, sizes: Array, transposed: bool) -> Array:
    inputs_first, ends = not transposed or isinstance(weights, Quantized), sizes.cumsum()
    small, *_, large = _tiles(len(x), len(sizes))
    used = jnp.flatnonzero(sizes, size=len(sizes))

    def add_group(n: Array, y: Array) -> Array:
        size, end, matrix = sizes[used[n]], ends[used[n]], weights[used[n]]
        matrix = matrix.matrix(x.dtype) if isinstance(matrix, Quantized) else matrix.astype(x.dtype)

        def write(tile: int, first: Array, n: Array, y: Array) -> Array:
            start, inside = _window(len(x), tile, first + n * tile, end)
            rows, old = (jax.lax.dynamic_slice_in_dim(z, start, tile) for z in (x, y))
            new = jnp.where(inside, rows_times(rows, matrix, inputs_first, x.dtype), old)
            return jax.lax.dynamic_update_slice_in_dim(y, new, start, 0)

        whole = (size + small - 1) // large if large > small else 0
        if large > small:
            y = jax.lax.fori_loop(0, whole, functools.partial(write, large, end - size), y)
        rest = size - whole * large
        return jax.lax.fori_loop(
            0, -(-rest // small), functools.partial(write, small, end - rest), y
        )

    zeros = jnp.zeros((len(x), weights.shape[1 if transposed else 2]), x.dtype)
    return jax.lax.fori_loop(0, jnp.count_nonzero(sizes), add_group, zeros)


@jax.jit
def outer(left: Array, right: Array, sizes: Array) -> Array:
    """[E, F, D]: each group's rows of `left`, transposed, times its rows of `right`."""
    tiles, ends = _tiles(len(left), len(sizes)), sizes.cumsum()

    def term(tile: int, first: Array, end: Array) -> Array:
        start, inside = _window(len(left), tile, first, end)
        a, b = (jax.lax.dynamic_slice_in_dim(z, start, tile) for z in (left, right))
        return dot("RF,RD->FD", jnp.where(inside, a, 0), b)

    def add_group(group: Array, stack: Array) -> Array:
        size, end, large = sizes[group], ends[group], tiles[-1]
        whole = jnp.maximum(size - 1, 0) // large
        rest = size - whole * large
        # Each term costs a pass over the matrix, so the rest is one term of the size that holds it.
        ways = [functools.partial(term, tile) for tile in tiles]
        total = jax.lax.switch((rest - 1) // tiles[0], ways, end - rest, end)
        total = jax.lax.fori_loop(
            0, whole, lambda n, y: y + term(large, end - size + n * large, end), total
        )
        return jax.lax.dynamic_update_index_in_dim(stack, total, group, 0)

    # It is all overwritten. Zeros would be made once for all calls, and then copied for each.
    stack = jnp.full((len(sizes), left.shape[1], right.shape[1]), left[0, 0], jnp.float32)
    return jax.lax.fori_loop(0, len(sizes), add_group, stack)


def _tiles(rows: int, groups: int) -> list[int]:
    """One to four times a quarter of the mean group."""
    least = 8 if hardware.on_cpu() and rows <= 8 * groups else 32  # as in decoding a batch
    small = min(max(least, rows // groups // 64 * 16), 128 if hardware.on_cpu() else 512)
    return [min(rows, small * n) for n in range(1, 5)]


def _window(rows: int, tile: int, first: Array, end: Array) -> tuple[Array, Array]:
    """Where a tile that holds row `first` starts, and [tile, 1] which of its rows are wanted."""
    start = jnp.minimum(first, rows - tile)
    index = start + jnp.arange(tile)[:, None]
    return start, (index >= first) & (index < end)
