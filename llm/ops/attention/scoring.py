"""How a query's product with a key becomes a logit."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from llm.ops.positions import SlopeBias, TableBias


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    scale: float = dataclasses.field(metadata={"static": True})
    cap: float | None = dataclasses.field(default=None, metadata={"static": True})
    bias: SlopeBias | TableBias | None = None

    def unbiased(self, products: Array) -> Array:
        return soft_cap(products * self.scale, self.cap)


def soft_cap(logits: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(logits / cap) if cap else logits
