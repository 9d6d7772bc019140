"""The product of activations and a master weight, in the activations' precision."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from llm import hardware
from llm.sharding import activation_spec, if_sharded, spec_of


def dot(equation: str, a: Array, b: Array, spec: PartitionSpec | None = None) -> Array:
    """An einsum that accumulates in float32.

    Accelerators round float32 operands unless told not to, so float32 asks for full precision.
    """
    return jnp.einsum(
        equation,
        a,
        b,
        precision="highest" if a.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
        out_sharding=None if spec is None else if_sharded(spec),
    )


def project(equation: str, x: Array, weight: Array) -> Array:
    """Rows of `x` times a weight whose inputs all come first or all last, in float32."""
    given, dimensions, output = equation.replace("->", ",").split(",")
    spec, weight = activation_spec(output), weight.astype(x.dtype)
    if if_sharded(spec) is not None or not hardware.on_cpu():
        return dot(equation, x, weight, spec)
    # XLA:CPU copies a weight that is not a plain matrix, and is slow with just one row.
    sizes = dict(zip(given + dimensions, x.shape + weight.shape, strict=True))
    inner = math.prod(sizes[d] for d in dimensions if d in given)
    rows = x.reshape(-1, inner)
    filled = jnp.pad(rows, [(0, int(len(rows) == 1)), (0, 0)])
    if dimensions[0] in given:
        product = dot("TD,DF->TF", filled, weight.reshape(inner, -1))
    else:
        product = dot("TD,FD->TF", filled, weight.reshape(-1, inner))
    return product[: len(rows)].reshape([sizes[d] for d in output])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def matmul(equation: str, x: Array, weight: Array) -> Array:
    """`einsum(equation, x, weight)` with operands of `x`'s type, in the backward pass too.

    JAX's own derivative would run the backward products in float32, at half the speed, and then
    round the weight's gradient to `x`'s type.
    """
    return project(equation, x, weight).astype(x.dtype)


def _forward(equation: str, x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return matmul(equation, x, weight), (x, weight)


def _backward(equation: str, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weight = saved
    inputs, weights, output = equation.replace("->", ",").split(",")
    dx = dot(f"{output},{weights}->{inputs}", dy, weight.astype(x.dtype), spec_of(x))
    dweight = dot(f"{inputs},{output}->{weights}", x, dy, spec_of(weight))
    return dx.astype(x.dtype), dweight.astype(weight.dtype)


matmul.defvjp(_forward, _backward)
