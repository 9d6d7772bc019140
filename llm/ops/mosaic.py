"""What our Mosaic GPU kernels share.

A block of threads has one warpgroup that fetches tiles into shared memory, several steps ahead, and
one or two that compute. Each of those owns 64 rows of the result.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from llm import hardware

type Ref = Any

ROWS = 64
_WARPGROUP = "warpgroup"


def objection(dtype: Any) -> str | None:
    device = hardware.target()
    if device.platform != "gpu" or not re.search(r"H([128]00|20)\b", device.device_kind):
        return "it needs an NVIDIA GPU of the Hopper generation"
    return None if dtype == jnp.bfloat16 else "it needs dtype bfloat16"


def launch(
    body: Callable[..., None], grid: dict[str, int], workers: int, results: Any, scratch: Sequence
) -> Callable[..., Any]:
    """The last axis of `grid` runs fastest."""
    return plgpu.kernel(
        body,
        out_type=results,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=workers + 1,
        thread_name=_WARPGROUP,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )


def worker() -> Array:
    return jax.lax.axis_index(_WARPGROUP)


def pipeline(
    step: Callable,
    around: Callable,
    grid: tuple,
    specs: Sequence,
    workers: int,
    stages: int,
    fetcher_registers: int = 40,
) -> Callable[..., None]:
    """Workers run `around(loop)`; `loop(carry)` runs `step(index, *tiles, carry)` over `grid`."""
    return plgpu.emit_pipeline_warp_specialized(
        step,
        grid=grid,
        in_specs=specs,
        compute_context=around,
        num_compute_wgs=workers,
        max_concurrent_steps=stages,
        memory_registers=fetcher_registers,
        wg_axis=_WARPGROUP,
    )


def tiles(shape: tuple[int | None, ...], index: Callable[..., tuple]) -> plgpu.BlockSpec:
    """Of a matrix that is to be multiplied."""
    return plgpu.BlockSpec(shape, index, transforms=_swizzled(jnp.bfloat16))


def buffers(workers: int, columns: int, dtype: Any) -> Any:
    """Shared memory for each worker's own rows."""
    return plgpu.SMEM((workers, ROWS, columns), dtype, transforms=_swizzled(dtype))


def _swizzled(dtype: Any) -> tuple:
    """The order in shared memory that tensor cores read."""
    columns = 128 // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]


def fetch(sources: Sequence[Ref], targets: Sequence[Ref], barrier: Ref) -> None:
    for source, target in zip(sources, targets, strict=True):
        plgpu.copy_gmem_to_smem(source, target, barrier)
    plgpu.barrier_wait(barrier)


def store(value: Array, buffer: Ref, target: Ref) -> None:
    buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, target)
    plgpu.wait_smem_to_gmem(0)


def full(shape: tuple[int, ...], value: float) -> Array:
    """A matrix, or a value for each of its rows."""
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def vector(source: Ref, axis: int) -> Array:
    """Loaded so that it can be spread along a matrix's `axis`, which it is as long as."""
    return plgpu.load(source, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def spread(values: Array, shape: tuple[int, ...], axis: int) -> Array:
    return jax.lax.broadcast_in_dim(values, shape, [axis])


def product(a: Ref, b: Ref, meanwhile: Callable[[], None] = lambda: None) -> Array:
    """`a` times the transpose of `b`."""

    def multiply(result: Ref) -> Array:
        plgpu.wgmma(result, a, b.transpose((1, 0)))
        meanwhile()
        return result[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32))


def add_product(total: Array, a: Array, b: Ref) -> Array:
    return pl.run_state(lambda ref: plgpu.wgmma(ref, a.astype(b.dtype), b))(plgpu.ACC.init(total))
