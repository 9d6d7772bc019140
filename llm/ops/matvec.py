"""One row times a matrix on a CPU, at the speed of its memory.

XLA's product kernels repack a narrow matrix for every call, and its reductions are slow. But it
fuses a sum of slices into one vectorised loop, which reads each weight once and widens it in a
register. That leaves a few partial sums for each output, which a float32 product adds up.
"""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jaxtyping import Array, Float

from llm.ops.quantized import GROUP, Quantized

MOST_ROWS = 4
"""Up to so many, taking rows one by one beats unpacking a quantized matrix."""

_TERMS = 16  # more take longer to compile, and gain nothing


def product(
    row: Float[Array, "D"], matrix: Array | Quantized, inputs_first: bool, *expert: Array
) -> Float[Array, "F"]:
    """With an `expert`, `matrix` is a stack. Each term slices that itself, or XLA would copy it."""
    row = row.astype(jnp.float32)
    if isinstance(matrix, Quantized):
        row = jnp.pad(row, (0, -len(row) % GROUP)).reshape(-1, GROUP, 1)
        sums = _sum(matrix.integers(n, *expert) * row[:, n] for n in range(GROUP))
        return jnp.ones(len(row)) @ (sums * matrix.scales[expert])
    if matrix.dtype == jnp.float32 and not expert:
        return row @ matrix if inputs_first else matrix @ row
    *stack, down, across = matrix.shape
    if inputs_first:
        count = max(n for n in range(1, _TERMS + 1) if down % n == 0)
        runs, row = matrix.reshape(*stack, -1, count, across), row.reshape(-1, count, 1)
        return jnp.ones(len(row)) @ _sum(runs[*expert, :, n] * row[:, n] for n in range(count))
    count = max(n for n in range(1, _TERMS + 1) if across % (16 * n) == 0 or n == 1)
    runs, row = matrix.reshape(*stack, down, count, -1), row.reshape(count, -1)
    return _sum(runs[*expert, :, n] * row[n] for n in range(count)) @ jnp.ones(row.shape[1])


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)
