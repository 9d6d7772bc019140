"""The product of activations and a master weight, in the activations' precision."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from llm import hardware
from llm.ops import matvec
from llm.ops.quantized import Quantized
from llm.sharding import if_sharded, place, spec, spec_of

PRODUCT = "product"  # the name by which rematerialisation keeps one


def terms(equation: str) -> list[str]:
    """The dimensions of the two operands and of the result."""
    return equation.replace("->", ",").split(",")


def dot(
    equation: str,
    a: Array,
    b: Array,
    where: PartitionSpec | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Array:
    """An einsum that accumulates in float32, and gives `dtype`.

    Accelerators round float32 operands unless told not to, so float32 asks for full precision.
    They round the result before it crosses a link; a CPU has no fast product that rounds.
    """
    return jnp.einsum(
        equation,
        a,
        b,
        precision="highest" if a.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32 if hardware.on_cpu() else dtype,
        out_sharding=None if where is None else if_sharded(where),
    ).astype(dtype)


def project(
    equation: str, x: Array, weight: Array | Quantized, dtype: DTypeLike = jnp.float32
) -> Array:
    """Rows of `x` times a weight whose inputs all come first or all last."""
    given, dimensions, output = terms(equation)
    sizes = dict(zip(given + dimensions, x.shape + weight.shape, strict=True))
    shape = [sizes[d] for d in output]
    where, packed = spec(output, shape), isinstance(weight, Quantized)
    if if_sharded(where) is not None or not hardware.on_cpu():
        whole = weight.whole(x.dtype, dimensions) if packed else weight.astype(x.dtype)  # type: ignore[union-attr]
        return dot(equation, place(x, given), place(whole, dimensions), where, dtype)
    # XLA:CPU copies a weight that is not a plain matrix.
    inner, inputs_first = (
        math.prod(sizes[d] for d in dimensions if d in given),
        dimensions[0] in given,
    )
    rows = x.reshape(-1, inner)
    if not isinstance(weight, Quantized):
        weight = weight.astype(x.dtype).reshape((inner, -1) if inputs_first else (-1, inner))
    if len(rows) <= (matvec.MOST_ROWS if packed else 1):
        product = jax.lax.map(lambda row: matvec.product(row, weight, inputs_first), rows)
    elif isinstance(weight, Quantized):
        product = dot("TD,DF->TF", rows, weight.matrix(x.dtype))
    else:
        product = rows_times(rows, weight, inputs_first)
    return product.reshape(shape).astype(dtype)


def rows_times(
    rows: Array, matrix: Array, inputs_first: bool, dtype: DTypeLike = jnp.float32
) -> Array:
    """XLA:CPU repacks the right operand, so in float32 a few rows take that place."""
    if inputs_first or rows.dtype != jnp.float32 or len(rows) > 128 or not hardware.on_cpu():
        return dot("TD,DF->TF" if inputs_first else "TD,FD->TF", rows, matrix, dtype=dtype)
    return jax.lax.optimization_barrier(dot("FD,TD->FT", matrix, rows, dtype=dtype)).T


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def matmul(equation: str, x: Array, weight: Array) -> Array:
    """`einsum(equation, x, weight)` with operands of `x`'s type, in the backward pass too.

    JAX's own derivative would run the backward products in float32, at half the speed, and then
    round the weight's gradient to `x`'s type. It would also keep the gathered weight.
    """
    return project(equation, x, weight, x.dtype)


def _forward(equation: str, x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return matmul(equation, x, weight), (x, weight)


def _backward(equation: str, saved: tuple[Array, Any], dy: Array) -> tuple[Array, Array | None]:
    x, weight = saved
    inputs, weights, output = terms(equation)
    if packed := isinstance(weight, Quantized):
        # Or XLA would keep every weight as the forward pass unpacked it.
        weight, dy = jax.lax.optimization_barrier((weight, dy))
        weight = weight.whole(x.dtype, weights)
    rounded = place(weight.astype(x.dtype), weights)
    dx = dot(f"{output},{weights}->{inputs}", dy, rounded, spec_of(x), x.dtype)
    if packed:
        return dx, None
    dweight = dot(f"{inputs},{output}->{weights}", place(x, inputs), dy, spec_of(weight))
    return dx, dweight.astype(weight.dtype)


matmul.defvjp(_forward, _backward)
