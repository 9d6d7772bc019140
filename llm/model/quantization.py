"""Which parameters are quantized, and how they lie on a mesh."""

import math
from typing import Any, Literal

import jax
from jax import Array

from llm.model.weights import Layout, Params, Weight, flatten
from llm.ops.quantized import GROUP, Quantized, quantize
from llm.sharding import WEIGHT_RULES, anyhow

Kind = Literal["int8", "int4"]


def quantized_layout(layout: Layout, kind: Kind | None) -> Layout:
    return jax.tree.map(lambda weight: _packed(weight, kind), layout) if kind else layout


def kind_of(params: Params) -> str | None:
    bits = [x.shape[-2] for name, x in flatten(params).items() if name.endswith(".words")]
    return f"int{min(bits)}" if bits else None


def _packed(weight: Weight, kind: Kind) -> Any:
    """Routers and small tables stay as they are. The token tables keep 8 bits."""
    is_table = weight.dimensions == "VD"
    if not (is_table or (weight.kind == "matrix" and "R" not in weight.dimensions)):
        return weight
    sizes = dict(zip(weight.dimensions, weight.shape, strict=True))
    stack = (sizes.pop("E"),) if "E" in sizes else ()
    inputs = [letter for letter in sizes if letter in (weight.inputs or "D")]
    outputs = [letter for letter in sizes if letter not in inputs]
    inner, outer = (tuple(sizes[letter] for letter in side) for side in (inputs, outputs))
    groups, columns = -(-math.prod(inner) // GROUP), math.prod(outer)
    bits = 8 if is_table or kind == "int8" else 4
    down, across = ("R", "R") if stack else (inputs[0], outputs[0])
    first = "E" * len(stack) + down
    words: Any = Weight("words", f"{first}R{across}", (*stack, groups, bits, columns))
    scales: Any = Weight("scales", first + across, (*stack, groups, columns))
    return Quantized(words, scales, inner, outer, next(iter(sizes)) in inputs)


def quantized(value: Array, like: Any) -> Quantized:
    """`like` is its part of a `quantized_layout`."""
    words, scales = _quantize(value, like)
    return Quantized(words, scales, like.inputs, like.outputs, like.inputs_first)


@jax.jit(static_argnums=1)
def _quantize(value: Array, like: Any) -> tuple[Array, Array]:
    *stack, _, bits, columns = like.words.shape

    def of_matrix(x: Array) -> tuple[Array, Array]:
        return quantize(
            x.reshape(-1, columns) if like.inputs_first else x.reshape(columns, -1).T, bits
        )

    where: Any = like.words.spec(WEIGHT_RULES), like.scales.spec(WEIGHT_RULES)
    return anyhow(jax.vmap(of_matrix) if stack else of_matrix, where)(value)
