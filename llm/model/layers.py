"""The layers that own parameters."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from llm.model.config import ModelConfig
from llm.model.weights import INIT_STD, Weight
from llm.ops.matmul import PRODUCT, matmul, terms
from llm.ops.quantized import Quantized
from llm.sharding import added, axes_of, gathered, on_each_shard, place

TRANSPOSED = "transposed_kernel"
"""Stands in for a `Linear`'s kernel, with the inputs last."""


def residual_std(config: ModelConfig) -> float:
    """For outputs to the residual stream, whose initial variance then does not grow with depth."""
    return INIT_STD / (2 * config.layers) ** 0.5


def look_up(table: Array | Quantized, ids: Array) -> Array:
    """Each device gives the rows that it has. XLA's own partitioning of this can crash."""
    split, packed = axes_of("V", len(table)), isinstance(table, Quantized)

    def own_rows(table: Any, ids: Array) -> Array:
        size = table.scales.shape[-1] if packed else len(table)
        ids -= jax.lax.axis_index(split) * size if split else 0
        if not packed:
            return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)[None]
        rows = table.rows(ids.clip(0, size - 1))[None]
        return rows * ((ids >= 0) & (ids < size))[..., None] if split else rows

    letters = jax.tree.map(lambda x: "R" * (x.ndim - 1) + "V", table) if packed else "V"
    return added(on_each_shard(own_rows, [letters, "BT"], "VBT")(table, ids))


class Linear(nn.Module):
    """The one layer that owns matrices. Its equation's letters are also its sharding axes."""

    equation: str
    shape: tuple[int, ...]
    bias: bool = False
    std: float = INIT_STD

    @nn.compact
    def kernel(self) -> Array:
        given, dimensions, _ = terms(self.equation)
        inputs = "".join(d for d in dimensions if d in given)
        return Weight("matrix", dimensions, self.shape, inputs, self.std).declare(self, "kernel")

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs, _, features = (term.removeprefix("BT") for term in terms(self.equation))
        if self.has_variable("params", TRANSPOSED):
            equation = f"BT{inputs},{features}{inputs}->BT{features}"
            y = matmul(equation, x, self.get_variable("params", TRANSPOSED))
        else:
            y = matmul(self.equation, x, self.kernel())
        if self.has_variable("params", "lora_a"):
            a, b = (self.variables["params"][name] for name in ("lora_a", "lora_b"))
            narrow = matmul(f"BT{inputs},{inputs}R->BTR", x, a)
            y += matmul(f"BTR,R{features}->BT{features}", narrow, b)
        y = checkpoint_name(y, PRODUCT)
        if not self.bias:
            return y
        bias = Weight("vector", features, y.shape[2:]).declare(self, "bias")
        return (y + place(bias, features).astype(jnp.float32)).astype(x.dtype)


class Norm(nn.Module):
    config: ModelConfig
    dimension: str = "D"

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def vector(name: str, fill: float) -> Array:
            weight = Weight("vector", self.dimension, x.shape[-1:], fill=fill)
            return gathered(weight.declare(self, name)).astype(jnp.float32)

        kind, y = self.config.norm, x.astype(jnp.float32)
        if kind == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + self.config.norm_eps)
        y *= 1 + vector("scale", 0) if kind == "rms_offset" else vector("scale", 1)
        return (y + vector("bias", 0) if kind == "layer" else y).astype(x.dtype)
