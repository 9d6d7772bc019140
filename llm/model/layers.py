"""The layers that own parameters."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from llm.model.weights import INIT_STD, Weight
from llm.ops.matmul import matmul
from llm.sharding import gathered

PRODUCT = "product"  # the name by which rematerialisation keeps a `Linear`'s output


class Linear(nn.Module):
    """The one layer that owns matrices. Its equation's letters are also its sharding axes."""

    equation: str
    shape: tuple[int, ...]
    std: float = INIT_STD

    @nn.compact
    def __call__(self, x: Array) -> Array:
        given, dimensions, _ = self.equation.replace("->", ",").split(",")
        inputs = "".join(d for d in dimensions if d in given)
        weight = Weight("matrix", dimensions, self.shape, inputs, self.std).declare(self, "kernel")
        return checkpoint_name(matmul(self.equation, x, weight), PRODUCT)


class RMSNorm(nn.Module):
    dimension: str
    eps: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = Weight("scale", self.dimension, x.shape[-1:]).declare(self, "scale")
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.eps)
        return (normed * gathered(scale)).astype(x.dtype)
