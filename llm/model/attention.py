"""The attention sublayer, over a stack's own tokens or over an encoder's output."""

from typing import NamedTuple

import flax.linen as nn
import jax
from jax import Array

from llm.model.config import Execution, ModelConfig
from llm.model.layers import Linear, Norm, residual_std
from llm.ops import packed_heads
from llm.ops.attention import attention, reference
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.kv_cache import LayerCache
from llm.ops.positions import SlopeBias, TableBias
from llm.ops.rope import Rotation, rotate


class View(NamedTuple):
    """What attention needs to know of the tokens, besides their states."""

    mask: Mask
    rotation: Rotation | None = None
    bias: SlopeBias | TableBias | None = None


class Attention(nn.Module):
    config: ModelConfig
    execution: Execution

    @nn.compact
    def __call__(
        self, x: Array, seen: Array | None, view: View, cache: LayerCache | None
    ) -> tuple[Array, LayerCache]:
        """Attend to the keys and values in `cache` and to those of `seen`, and return them all."""
        c = self.config
        biased = "qkv" in c.biases

        kind = self.execution.cache if view.mask.causal else None
        spread = packed_heads.spread if kind else lambda y: y

        def positioned(y: Array, name: str) -> Array:
            y = Norm(c, "H", name=name)(y) if c.qk_norm else y
            return spread(rotate(y, view.rotation) if view.rotation else y)

        q = Linear("BTD,DNH->BTNH", (c.width, c.heads, c.head_size), biased, name="query")(x)
        if seen is not None:
            shape = (c.width, c.kv_heads, c.head_size)
            k = positioned(Linear("BTD,DKH->BTKH", shape, biased, name="key")(seen), "key_norm")
            v = spread(Linear("BTD,DKH->BTKH", shape, biased, name="value")(seen))
            if kind:  # with no cache too, so that a score shows what it costs
                k, v = (packed_heads.pack(y, packed_heads.width(c.head_size, kind)) for y in (k, v))
            cache = cache.write(k, v, view.mask.offsets) if cache else LayerCache(k, v)  # type: ignore[arg-type]
        assert cache
        scoring = Scoring(c.attention_scale, c.attention_cap, view.bias)
        q = positioned(q, "query_norm")
        if self.is_mutable_collection("maps") and not self.is_initializing():
            keys = packed_heads.unpack(cache.keys, c.head_size, q.dtype)
            maps = reference.weights(q, keys, view.mask, scoring)
            self.sow("maps", "weights", jax.lax.collapse(maps, 1, 3))
        mixed = spread(attention(q, *cache, view.mask, scoring, self.execution.attention))
        shape = (c.heads, c.head_size, c.width)
        output = Linear(
            "BTNH,NHD->BTD", shape, "output" in c.biases, residual_std(c), name="output"
        )
        return output(mixed), cache
