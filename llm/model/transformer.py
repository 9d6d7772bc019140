"""The whole model: embeddings, one or two stacks, and a head."""

import dataclasses
import functools
from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from llm.model.config import Execution, ModelConfig
from llm.model.feed_forward import ACTIVATIONS
from llm.model.layers import Linear, Norm, look_up
from llm.model.stack import Stack
from llm.model.weights import INIT_STD, Layout, Params, Weight
from llm.ops import packed_heads
from llm.ops.cross_entropy import Readout
from llm.ops.experts import Routing
from llm.ops.kv_cache import Cache
from llm.ops.rope import Rope
from llm.sharding import on_each_shard, place
from llm.tokens import Tokens


class Output(NamedTuple):
    hidden: Float[Array, "B P D"]
    """What the readout turns into logits. Callers project only the part that they need."""
    states: Float[Array, "B T D"]
    """The last stack's output, before any head."""
    cache: Cache | None
    routing: list[Routing]
    """One for each layer that has experts."""


class Transformer(nn.Module):
    config: ModelConfig
    execution: Execution = Execution()

    @nn.compact
    def __call__(
        self,
        tokens: Tokens,
        source: Tokens | None = None,
        cache: Cache | None = None,
        picks: Int[Array, "B P"] | None = None,
        branching: bool = False,
    ) -> Output:
        """With a cache, `tokens` (one segment, padded on the right) follow those in it.

        An encoder-decoder needs its `source` once; after that the cache stands for it.
        If `branching`, segments are numbered as `tokens.BRANCHES` says.
        """
        c = self.config
        # The first logits are as large as they would be with no scale.
        table = Weight("table", "VD", (c.vocab_size, c.width), std=INIT_STD / c.logit_scale)
        embedding = table.declare(self, "embedding")
        if not c.tie_embeddings:
            table.declare(self, "unembedding")

        def embed(tokens: Tokens) -> Array:
            return look_up(embedding, tokens.ids).astype(jnp.float32) * c.embedding_scale

        stack = functools.partial(
            Stack, c, self.execution, spectrum=self.get_variable("params", "spectrum")
        )
        memory, segments = None, cache.memory_segments if cache else None
        routing: list[Routing] = []
        if source:
            encoder = stack(c.encoder_layers, causal=False, name="encoder")
            memory, _, routing = encoder(embed(source), source)
            segments = source.segments
        causal = c.type != "encoder"
        last = stack(c.layers, causal, name="decoder" if causal else "encoder")
        states, cache, more = last(embed(tokens), tokens, memory, segments, cache, branching)
        picked = states if picks is None else on_each_shard(_pick, ["B", "B"], "B")(states, picks)
        return Output(self._head(picked) * c.logit_scale, states, cache, routing + more)

    @nn.nowrap
    def _head(self, x: Array) -> Array:
        c = self.config
        dense = functools.partial(Linear, "BTD,DF->BTF", (c.width, c.width), bias=True)
        # A pooler is kept while unused, for a classifier that starts from these weights.
        pooled = place(jnp.tanh(dense(name="pooler")(x)), "BT") if c.pooler else x
        if c.head == "classes":
            Weight("table", "RD", (len(c.labels), c.width)).declare(self, "classes")
            Weight("vector", "R", (len(c.labels),)).declare(self, "class_bias")
            return pooled
        if c.head == "score":
            Weight("table", "RD", (1, c.width), std=0.0).declare(self, "score")
        if c.head == "transformed_tokens":
            Weight("vector", "V", (c.vocab_size,)).declare(self, "token_bias")
            x = place(ACTIVATIONS[c.activation](dense(name="transform")(x)), "BT")
            return Norm(c, name="transform_norm")(x)
        return x

    @nn.nowrap
    def run(self, params: Params, tokens: Tokens, **inputs: object) -> Output:
        return self.apply({"params": params}, tokens, **inputs)  # type: ignore[return-value, arg-type]

    @nn.nowrap
    def extend(
        self, params: Params, tokens: Tokens, cache: Cache, **inputs: object
    ) -> tuple[Float[Array, "B P V"], Cache]:
        """Read many tokens or one after those in the cache, and give their logits."""
        output = self.run(params, tokens, cache=cache, **inputs)
        assert output.cache
        return self.readout(params)(output.hidden), output.cache

    @nn.nowrap
    def readout(self, params: Params) -> Readout:
        if self.config.head == "classes":
            return Readout(params["classes"], params["class_bias"])
        if self.config.head == "score":
            return Readout(params["score"])
        table = params["embedding" if self.config.tie_embeddings else "unembedding"]
        return Readout(table, params.get("token_bias"), self.config.logit_cap)

    @property
    def cache_value_bytes(self) -> float:
        size, kind = self.config.head_size, self.execution.cache
        return (
            packed_heads.width(size, kind) / size
            if kind
            else jnp.dtype(self.execution.dtype).itemsize
        )

    @nn.nowrap
    def empty_cache(self, rows: int, capacity: int, source_length: int = 0) -> Cache:
        c = self.config
        shape = (rows, capacity, c.kv_heads, c.head_size)
        return Cache.empty(
            c.layers, shape, self.execution.dtype, source_length, self.execution.cache
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A model with its parameters, as an argument of compiled functions."""

    model: Transformer = dataclasses.field(metadata={"static": True})
    params: Params

    @classmethod
    def of(cls, model: Transformer, params: Params) -> Self:
        """The RoPE scaling moves among the parameters, so that another one compiles nothing."""
        config = model.config
        if not isinstance(config.position, Rope):
            return cls(model, params)
        plain = Transformer(config.replace(position=Rope()), model.execution)
        return cls(plain, params | {"spectrum": config.position.spectrum(config.head_size)})


def new_parts(stored: ModelConfig, wanted: ModelConfig) -> tuple[str, ...]:
    """What an objective's own head adds to a model. Classes are kept only under the same labels."""
    relabelled = stored.labels != wanted.labels
    kept = [name for name in layout_of(stored) if not (relabelled and "class" in name)]
    return tuple(name for name in layout_of(wanted) if name not in kept)


def _pick(states: Array, picks: Array) -> Array:
    return jnp.take_along_axis(states, picks[..., None], axis=1)


@functools.cache
def layout_of(config: ModelConfig) -> Layout:
    """Describes every parameter without making any."""
    layout: Layout = {}

    def trace(tokens: Tokens) -> None:
        model = Transformer(config, Execution(attention="reference"))
        source = tokens if config.encoder_layers else None
        layout.update(model.init(jax.random.key(0), tokens, source)["layout"])

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jax.eval_shape(trace, Tokens.padded([[0]], 1))
    return layout
