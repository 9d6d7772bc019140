"""One transformer layer: attention, then a feed-forward, each on a normed residual stream."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from llm.model.config import Execution, ModelConfig
from llm.model.layers import Linear, RMSNorm
from llm.model.weights import INIT_STD
from llm.ops.attention import attention
from llm.ops.attention.mask import Mask
from llm.ops.kv_cache import LayerCache
from llm.ops.rope import Rotation, rotate


def _residual_std(config: ModelConfig) -> float:
    """Keeps the initial variance of the residual stream independent of depth."""
    return INIT_STD / (2 * config.layers) ** 0.5


class Attention(nn.Module):
    config: ModelConfig
    execution: Execution

    @nn.compact
    def __call__(
        self, x: Array, mask: Mask, rotation: Rotation, cache: LayerCache | None
    ) -> tuple[Array, LayerCache | None]:
        c = self.config
        q = Linear("BTD,DNH->BTNH", (c.width, c.heads, c.head_size), name="query")(x)
        k = Linear("BTD,DKH->BTKH", (c.width, c.kv_heads, c.head_size), name="key")(x)
        v = Linear("BTD,DKH->BTKH", (c.width, c.kv_heads, c.head_size), name="value")(x)
        if c.qk_norm:
            q = RMSNorm("H", c.norm_eps, name="query_norm")(q)
            k = RMSNorm("H", c.norm_eps, name="key_norm")(k)
        q, k = rotate(q, rotation), rotate(k, rotation)
        if cache is not None:
            assert mask.offsets is not None
            k, v = cache = cache.write(k, v, mask.offsets)
        mixed = attention(q, k, v, mask, self.execution.attention)
        shape = (c.heads, c.head_size, c.width)
        return Linear("BTNH,NHD->BTD", shape, _residual_std(c), name="output")(mixed), cache


class FeedForward(nn.Module):
    """SwiGLU."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        c = self.config
        gate = Linear("BTD,DF->BTF", (c.width, c.ffn_width), name="gate")(x)
        up = Linear("BTD,DF->BTF", (c.width, c.ffn_width), name="up")(x)
        hidden = (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype)
        return Linear("BTF,FD->BTD", (c.ffn_width, c.width), _residual_std(c), name="down")(hidden)


class Block(nn.Module):
    config: ModelConfig
    execution: Execution

    @nn.compact
    def __call__(
        self, x: Array, mask: Mask, rotation: Rotation, cache: LayerCache | None
    ) -> tuple[Array, LayerCache | None]:
        c = self.config
        normed = RMSNorm("D", c.norm_eps, name="attention_norm")(x)
        mixed, cache = Attention(c, self.execution, name="attention")(normed, mask, rotation, cache)
        x += mixed
        normed = RMSNorm("D", c.norm_eps, name="feed_forward_norm")(x)
        return x + FeedForward(c, name="feed_forward")(normed), cache
