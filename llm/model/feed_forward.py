"""The feed-forward sublayer: dense, or a mixture of experts."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from llm.model.config import ModelConfig
from llm.model.layers import Linear, residual_std
from llm.ops.dispatch import mix
from llm.ops.experts import Routing, route

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


def _inputs(config: ModelConfig) -> tuple[str, ...]:
    return ("up", "gate") if config.gated else ("up",)


def _activate(config: ModelConfig, up: Array, gate: Array | None = None) -> Array:
    activation, wide = ACTIVATIONS[config.activation], up.astype(jnp.float32)
    hidden = activation(wide) if gate is None else activation(gate.astype(jnp.float32)) * wide
    return hidden.astype(up.dtype)


class FeedForward(nn.Module):
    config: ModelConfig
    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        c, biased = self.config, "ffn" in self.config.biases
        expand = functools.partial(Linear, "BTD,DF->BTF", (c.width, self.width), biased)
        hidden = _activate(c, **{name: expand(name=name)(x) for name in _inputs(c)})
        down = Linear("BTF,FD->BTD", (self.width, c.width), biased, residual_std(c), name="down")
        return down(hidden)


class Mixture(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: Array, real: Array) -> tuple[Array, Routing]:
        c, experts = self.config, self.config.experts
        assert experts
        # In float32, because rounding would change which experts are chosen.
        router = Linear("BTD,DR->BTR", (c.width, experts.count), name="router")
        logits = router(x.astype(jnp.float32))
        choice, routing = route(logits, real, experts.active, bool(experts.normalise))
        shape = (experts.count, experts.width, c.width)
        matrices = {name: Linear("BTD,EFD->BTEF", shape, name=name) for name in _inputs(c)}
        matrices["down"] = Linear("BTEF,EFD->BTD", shape, std=residual_std(c), name="down")
        weights = {name: matrix.kernel() for name, matrix in matrices.items()}
        y = mix(x, choice, weights, functools.partial(_activate, c))
        if experts.shared_width:
            gate = jax.nn.sigmoid(Linear("BTD,DR->BTR", (c.width, 1), name="shared_gate")(x))
            y += gate * FeedForward(c, experts.shared_width, name="shared")(x)
        return y, routing
