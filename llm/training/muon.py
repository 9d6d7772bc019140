"""Muon's orthogonalisation.

Matrices of one shape are stacked and dealt out, so that each device works on whole ones. Iterating
on sharded matrices, as optax does, spends more time in collectives than in products.
"""

import collections
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from llm.model.weights import Layout, Params, Weight, flatten, unflatten
from llm.ops.matmul import dot
from llm.sharding import on_each_shard, place, spec_of

_QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 5
_ADAM_RMS = 0.2  # of AdamW's usual update, so that one learning rate serves both


def orthogonalised(updates: Params, layout: Layout, dtype: str) -> Params:
    """`updates` holds only the layout's matrices. The products are taken in `dtype`."""
    leaves, weights = flatten(updates), flatten(layout)
    groups = collections.defaultdict(list)
    for name in leaves:
        groups[weights[name]].append(name)
    for weight, names in groups.items():
        stack = jnp.stack([leaves[name] for name in names])
        spare = -len(names) % jax.sharding.get_abstract_mesh().size
        padded = jnp.pad(stack, [(0, spare)] + [(0, 0)] * len(weight.shape))
        result = on_each_shard(functools.partial(_each, weight, dtype), ["A"], "A")(padded)
        leaves.update(zip(names, place(result, spec_of(stack)), strict=False))
    return unflatten(leaves, updates)


def _each(weight: Weight, dtype: str, stack: Array) -> Array:
    """Each expert's matrix is taken alone. A weight's inputs all come first, or all last."""
    sizes = [
        (d in weight.inputs, n)
        for d, n in zip(weight.dimensions, weight.shape, strict=True)
        if d != "E"
    ]
    rows = math.prod(n for side, n in sizes if side == sizes[0][0])
    x = stack.reshape(-1, rows, math.prod(n for _, n in sizes) // rows)
    x = _newton_schulz(x, dtype) if rows <= x.shape[2] else _newton_schulz(x.mT, dtype).mT
    return x.reshape(stack.shape) * _ADAM_RMS * max(x.shape[1:]) ** 0.5


def _newton_schulz(x: Array, dtype: str) -> Array:
    """Brings the singular values of wide matrices near 1."""
    a, b, c = _QUINTIC

    def iterate(_: int, x: Array) -> Array:
        gram = dot("BTD,BSD->BTS", x, x).astype(dtype)
        factor = b * gram + c * dot("BTD,BSD->BTS", gram, gram)
        return (a * x + dot("BTS,BSD->BTD", factor.astype(dtype), x)).astype(dtype)

    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-12
    return jax.lax.fori_loop(0, _ITERATIONS, iterate, x.astype(dtype)).astype(jnp.float32)
