"""Grouped products for Hopper GPUs. Groups fill whole tiles, so that no tile needs a mask."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from llm.ops import mosaic
from llm.ops.mosaic import ROWS, Ref

ALIGNMENT = 2 * ROWS
LARGEST_TILE = 256
_DEPTH = 64  # of the dimension that is summed over, in one step


def objection(dtype: Any, shape: tuple[int, ...]) -> str | None:
    uneven = any(size % 64 for size in shape[1:])
    return mosaic.objection(dtype) or ("it needs multiples of 64" if uneven else None)


@functools.partial(jax.jit, static_argnames="transposed")  # traced once for all layers
def product(x: Array, weights: Array, sizes: Array, transposed: bool) -> Array:
    width = weights.shape[1 if transposed else 2]
    columns, tiles = math.gcd(width, LARGEST_TILE), len(x) // ALIGNMENT
    owners = (sizes.cumsum() <= ALIGNMENT * jnp.arange(tiles)[:, None]).sum(1)

    def body(x: Ref, weights: Ref, owners: Ref, y: Ref, buffers: Ref) -> None:
        tile, column = jax.lax.axis_index("tile"), jax.lax.axis_index("column")
        owner = owners[tile]

        def operands(rows: Ref, matrix: Ref) -> tuple[Ref, Ref]:
            return rows.at[mosaic.worker()], matrix.transpose((1, 0)) if transposed else matrix

        matrix = mosaic.tiles((_DEPTH, columns), lambda n: (n, column))
        if transposed:
            matrix = mosaic.tiles((columns, _DEPTH), lambda n: (column, n))
        specs = [mosaic.tiles((2, ROWS, _DEPTH), lambda n: (tile, 0, n)), matrix]

        @pl.when(owner < len(sizes))
        def _() -> None:
            target = y.at[2 * tile + mosaic.worker(), :, pl.ds(column * columns, columns)]
            _sum(operands, x.shape[2] // _DEPTH, specs, buffers, target)(x, weights.at[owner])

    halves = x.reshape(2 * tiles, ROWS, -1)
    result = jax.ShapeDtypeStruct((2 * tiles, ROWS, width), x.dtype)
    grid, scratch = (
        {"tile": tiles, "column": width // columns},
        [mosaic.buffers(2, columns, x.dtype)],
    )
    kernel = mosaic.launch(body, grid, 2, result, scratch)
    return kernel(halves, weights.astype(x.dtype), owners).reshape(len(x), width)


@jax.jit
def outer(left: Array, right: Array, sizes: Array) -> Array:
    inner, width = left.shape[1], right.shape[1]
    workers, columns = math.gcd(inner // ROWS, 2), math.gcd(width, 128)

    def body(left: Ref, right: Ref, firsts: Ref, counts: Ref, total: Ref, buffers: Ref) -> None:
        group, tile, column = map(jax.lax.axis_index, ("group", "tile", "column"))
        first, start = firsts[group], (tile * workers + mosaic.worker()) * ROWS

        def operands(rows: Ref, others: Ref) -> tuple[Ref, Ref]:
            return rows.at[:, pl.ds(mosaic.worker() * ROWS, ROWS)].transpose((1, 0)), others

        specs = [
            mosaic.tiles((_DEPTH, workers * ROWS), lambda n: (first + n, tile)),
            mosaic.tiles((_DEPTH, columns), lambda n: (first + n, column)),
        ]
        target = total.at[group, pl.ds(start, ROWS), pl.ds(column * columns, columns)]
        _sum(operands, counts[group], specs, buffers, target)(left, right)

    grid = {"group": len(sizes), "tile": inner // (workers * ROWS), "column": width // columns}
    result = jax.ShapeDtypeStruct((len(sizes), inner, width), jnp.float32)
    kernel = mosaic.launch(
        body, grid, workers, result, [mosaic.buffers(workers, columns, jnp.float32)]
    )
    return kernel(left, right, (sizes.cumsum() - sizes) // _DEPTH, sizes // _DEPTH)


def _sum(operands: Callable, steps: Any, specs: list, buffers: Ref, target: Ref) -> Callable:
    """A pipeline that writes to `target` the sum of the products of `operands(*tiles)`."""

    def step(_: tuple, a: Ref, b: Ref, total: Array) -> Array:
        return pl.run_state(lambda ref: plgpu.wgmma(ref, *operands(a, b)))(plgpu.ACC.init(total))

    def around(loop: Callable) -> None:
        mosaic.store(loop(mosaic.full(buffers.shape[1:], 0)), buffers.at[mosaic.worker()], target)

    return mosaic.pipeline(step, around, (steps,), specs, buffers.shape[0], stages=3)
