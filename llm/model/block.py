"""One transformer layer: attention, cross-attention if there is an encoder, and a feed-forward."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
from jax import Array

from llm.model.attention import Attention, View
from llm.model.config import Execution, ModelConfig
from llm.model.feed_forward import FeedForward, Mixture
from llm.model.layers import Norm
from llm.ops.attention.mask import Mask
from llm.ops.dropout import dropout
from llm.ops.experts import Routing
from llm.ops.kv_cache import LayerCache


class Context(NamedTuple):
    """What all layers of a stack share."""

    view: View
    noise: Array | None
    memory: Array | None
    """An encoder's output; None if there is none, or if its keys and values are cached."""
    memory_mask: Mask | None


class Trace(NamedTuple):
    """What a layer leaves behind, besides its output."""

    cache: LayerCache | None = None
    memory: LayerCache | None = None
    routing: Routing | None = None


class Block(nn.Module):
    config: ModelConfig
    execution: Execution
    window: int | None
    sparse: bool

    @nn.compact
    def __call__(
        self, x: Array, index: Array | int, context: Context, before: Trace
    ) -> tuple[Array, Trace]:
        c, placement = self.config, self.config.norm_placement

        def enter(x: Array, name: str) -> Array:
            return x if placement == "post" else Norm(c, name=f"{name}_norm")(x)

        def leave(x: Array, y: Array, name: str, site: int) -> Array:
            if placement == "sandwich":
                y = Norm(c, name=f"{name}_output_norm")(y)
            x += dropout(y, c.dropout, context.noise, 3 * index + site) * c.residual_scale
            return Norm(c, name=f"{name}_norm")(x) if placement == "post" else x

        mask = dataclasses.replace(context.view.mask, window=self.window)
        y, attend = enter(x, "attention"), Attention(c, self.execution, name="attention")
        y, cache = attend(y, y, context.view._replace(mask=mask), before.cache)
        x, memory, routing = leave(x, y, "attention", 1), None, None

        if context.memory_mask:
            y, attend = enter(x, "cross"), Attention(c, self.execution, name="cross")
            y, memory = attend(y, context.memory, View(context.memory_mask), before.memory)
            x = leave(x, y, "cross", 2)

        y = enter(x, "feed_forward")
        if self.sparse:
            y, routing = Mixture(c, name="experts")(y, mask.query_segments != 0)
        else:
            y = FeedForward(c, c.ffn_width, name="feed_forward")(y)
        return leave(x, y, "feed_forward", 3), Trace(cache, memory, routing)
