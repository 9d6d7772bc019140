"""The stack of blocks, from tokens to hidden states."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from llm.model.block import Block
from llm.model.config import Execution, ModelConfig
from llm.model.layers import PRODUCT, RMSNorm
from llm.model.weights import Layout, Params, Weight
from llm.ops.attention.mask import Mask
from llm.ops.kv_cache import Cache
from llm.ops.matmul import dot
from llm.ops.rope import Rotation, rotation
from llm.sharding import activation_spec, gathered, if_sharded
from llm.tokens import Tokens

_KEPT_BY_REMAT = {"matmuls": jax.checkpoint_policies.save_only_these_names(PRODUCT), "full": None}


class Transformer(nn.Module):
    """Returns hidden states and not logits, so that callers project only what they need."""

    config: ModelConfig
    execution: Execution = Execution()

    @nn.compact
    def __call__(self, tokens: Tokens, cache: Cache | None = None) -> tuple[Array, Cache | None]:
        c = self.config
        table = Weight("table", "VD", (c.vocab_size, c.width))
        embedding = gathered(table.declare(self, "embedding"))
        if not c.tie_embeddings:
            table.declare(self, "unembedding")
        x = embedding.at[tokens.ids].get(out_sharding=if_sharded(activation_spec("BTD")))
        x = x.astype(self.execution.dtype)
        if cache is None:
            mask, positions = Mask(tokens.segments, tokens.segments), tokens.positions
        else:
            lengths = cache.lengths + tokens.segments.sum(-1)
            filled = jnp.arange(cache.capacity) < lengths[:, None]
            mask = Mask(tokens.segments, filled.astype(jnp.int32), cache.lengths)
            positions = tokens.positions + cache.lengths[:, None]
        turn = rotation(positions, c.position.frequencies(c.head_size))

        if self.execution.scan and cache is None and not self.is_initializing():
            x = self._scan(x, mask, turn)
        else:
            layers: list = list(cache.layers) if cache else [None] * c.layers
            for i in range(c.layers):
                x, layers[i] = self._block(name=f"layer_{i}")(x, mask, turn, layers[i])
            cache = cache and Cache(tuple(layers), lengths)
        return RMSNorm("D", c.norm_eps, name="final_norm")(x), cache

    @nn.nowrap
    def _block(self, **placement: str | None) -> Block:
        block = Block
        if self.execution.remat != "none" and not self.is_initializing():
            block = nn.remat(Block, policy=_KEPT_BY_REMAT[self.execution.remat])
        return block(self.config, self.execution, **placement)  # type: ignore[arg-type]

    @nn.nowrap
    def _scan(self, x: Array, mask: Mask, turn: Rotation) -> Array:
        """Parameters are stored layer by layer, and stacked only here."""
        layers = [self.variables["params"][f"layer_{i}"] for i in range(self.config.layers)]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
        block = self._block(parent=None)

        def layer(x: Array, params: Params) -> tuple[Array, None]:
            return block.apply({"params": params}, x, mask, turn, None)  # type: ignore[return-value]

        return jax.lax.scan(layer, x, stacked)[0]

    @nn.nowrap
    def hidden(self, params: Params, tokens: Tokens) -> Float[Array, "B T D"]:
        return self.apply({"params": params}, tokens)[0]

    @nn.nowrap
    def extend(self, params: Params, tokens: Tokens, cache: Cache) -> tuple[Array, Cache]:
        """Read `tokens` (one segment, padded on the right) after those in the cache."""
        return self.apply({"params": params}, tokens, cache)  # type: ignore[return-value]

    @nn.nowrap
    def output_table(self, params: Params) -> Float[Array, "V D"]:
        return params["embedding" if self.config.tie_embeddings else "unembedding"]

    @nn.nowrap
    def logits(self, params: Params, hidden: Float[Array, "B T D"]) -> Float[Array, "B T V"]:
        table = self.output_table(params).astype(hidden.dtype)
        return dot("BTD,VD->BTV", hidden, table, activation_spec("BTV"))

    @nn.nowrap
    def empty_cache(self, rows: int, capacity: int) -> Cache:
        shape = (rows, capacity, self.config.kv_heads, self.config.head_size)
        return Cache.empty(self.config.layers, shape, self.execution.dtype)


@functools.cache
def layout_of(config: ModelConfig) -> Layout:
    """Describes every parameter without making any."""
    layout: Layout = {}

    def trace(tokens: Tokens) -> None:
        model = Transformer(config, Execution(attention="reference"))
        layout.update(model.init(jax.random.key(0), tokens)["layout"])

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jax.eval_shape(trace, Tokens.padded([[0]], 1))
    return layout
