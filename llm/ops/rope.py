"""Rotary position embeddings. Feature i is paired with feature i + H/2."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int

from llm.config import Config


class Rope(Config):
    type: Literal["rope"] = "rope"
    theta: float = pydantic.Field(default=10_000.0, gt=1)

    def frequencies(self, head_size: int) -> np.ndarray:
        return (self.theta ** -(np.arange(0, head_size, 2) / head_size)).astype(np.float32)


class Rotation(NamedTuple):
    cos: Float[Array, "B T 1 H/2"]
    sin: Float[Array, "B T 1 H/2"]


def rotation(positions: Int[Array, "B T"], frequencies: np.ndarray) -> Rotation:
    """Always in float32: bfloat16 cannot tell position 257 from 256."""
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
    return Rotation(jnp.cos(angles), jnp.sin(angles))


def rotate(x: Float[Array, "B T N H"], by: Rotation) -> Float[Array, "B T N H"]:
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    halves = [first * by.cos - second * by.sin, second * by.cos + first * by.sin]
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)
