"""The feed-forward sublayer: dense, or a mixture of experts."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from llm.model.config import ModelConfig
from llm.model.layers import Linear, residual_std
from llm.ops.experts import Routing, route
from llm.sharding import on_each_shard

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


def _expand(config: ModelConfig, linear: Callable[..., Linear], x: Array) -> Array:
    up = linear(name="up")(x).astype(jnp.float32)
    activation = ACTIVATIONS[config.activation]
    if config.gated:
        return activation(linear(name="gate")(x).astype(jnp.float32)) * up
    return activation(up)


class FeedForward(nn.Module):
    config: ModelConfig
    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        c, biased = self.config, "ffn" in self.config.biases
        hidden = _expand(
            c, functools.partial(Linear, "BTD,DF->BTF", (c.width, self.width), biased), x
        )
        down = Linear("BTF,FD->BTD", (self.width, c.width), biased, residual_std(c), name="down")
        return down(hidden.astype(x.dtype))


class Mixture(nn.Module):
    """Every expert runs on every token, and the gates keep the chosen ones."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Array, real: Array) -> tuple[Array, Routing]:
        c, experts = self.config, self.config.experts
        assert experts
        # In float32, because rounding would change which experts are chosen.
        logits = Linear("BTD,DR->BTR", (c.width, experts.count), name="router")(
            x.astype(jnp.float32)
        )
        choose = functools.partial(route, active=experts.active, normalise=bool(experts.normalise))
        gates, routing = on_each_shard(choose, ["B", "B"], "B")(logits, real)
        shape = (experts.count, experts.width, c.width)
        hidden = _expand(c, functools.partial(Linear, "BTD,EFD->BTEF", shape), x) * gates[..., None]
        y = Linear("BTEF,EFD->BTD", shape, std=residual_std(c), name="down")(hidden.astype(x.dtype))
        if experts.shared_width:
            gate = jax.nn.sigmoid(Linear("BTD,DR->BTR", (c.width, 1), name="shared_gate")(x))
            y += gate * FeedForward(c, experts.shared_width, name="shared")(x)
        return y, routing
