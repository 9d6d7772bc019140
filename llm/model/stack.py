"""An encoder or a decoder: positions, blocks and a last norm."""

from operator import itemgetter
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from llm.model.attention import View
from llm.model.block import Block, Context, Trace
from llm.model.config import Execution, ModelConfig
from llm.model.layers import Norm, look_up
from llm.model.weights import Params, Weight
from llm.ops.attention import ring
from llm.ops.attention.blockwise import ATTENDED
from llm.ops.attention.mask import Mask
from llm.ops.dropout import dropout
from llm.ops.experts import Routing
from llm.ops.kv_cache import Cache
from llm.ops.matmul import PRODUCT
from llm.ops.positions import (
    Alibi,
    Buckets,
    Learned,
    Sinusoidal,
    SlopeBias,
    TableBias,
    sequence_lengths,
)
from llm.ops.rope import Rope, Spectrum
from llm.sharding import axes_of, gathered, on_each_shard
from llm.tokens import Tokens

_KEPT_BY_REMAT = {"none": (PRODUCT, ATTENDED), "matmuls": (PRODUCT,), "full": ()}


class Stack(nn.Module):
    config: ModelConfig
    execution: Execution
    layers: int
    causal: bool
    spectrum: Spectrum | None = None
    """In place of the config's."""

    @nn.compact
    def __call__(
        self,
        x: Array,
        tokens: Tokens,
        memory: Array | None = None,
        memory_segments: Array | None = None,
        cache: Cache | None = None,
        branching: bool = False,
    ) -> tuple[Array, Cache | None, list[Routing]]:
        c, in_ring = self.config, cache is None and bool(axes_of("T", x.shape[1]))
        if cache is None:
            measure = on_each_shard(sequence_lengths, ["B", "B"], "B")
            final_lengths = measure(tokens.segments, tokens.positions)
            if in_ring and not (self.spectrum or c.follows_length):
                final_lengths = tokens.positions  # any will do, and these need no gathering
            if in_ring:
                x, tokens, final_lengths = ring.dealt((x, tokens, final_lengths))
            flags = {"causal": self.causal, "in_ring": in_ring, "branching": branching}
            mask = Mask(tokens.segments, tokens.segments, None, **flags)
        else:
            lengths = cache.lengths + tokens.segments.sum(-1)
            filled = jnp.arange(cache.capacity) < lengths[:, None]
            mask = Mask(tokens.segments, filled.astype(jnp.int32), cache.lengths)
            tokens = tokens._replace(positions=tokens.positions + cache.lengths[:, None])
            final_lengths = cache.final_lengths[:, None]
        segments = tokens.segments
        x, view = self._locate(x, tokens.positions, final_lengths, View(mask))
        if c.token_types:  # every token is of the first type
            table = Weight("table", "RD", (c.token_types, c.width)).declare(self, "token_types")
            x += gathered(table)[0]
        if c.embedding_norm:
            x = Norm(c, name="embedding_norm")(x)
        x = dropout(x, c.dropout, tokens.noise, 0).astype(self.execution.dtype)

        cross = None if memory_segments is None else Mask(segments, memory_segments, causal=False)
        context = Context(view, tokens.noise, memory, cross)
        if self.execution.scan and cache is None and not self.is_initializing():
            x, traces = self._scan(x, context)
        else:
            traces, kinds = [], [self._kind(i) for i in range(self.layers)]
            for i in range(self.layers):
                self._record(x)
                remembered = cache.memory[i] if cache and cache.memory else None
                before = Trace(cache.layers[i] if cache else None, remembered)
                if cache:
                    params = self.variables["params"][f"layer_{i}"]
                    x, trace = _apply(self._block(i, parent=None), params, x, i, context, before)
                elif self.is_initializing() and (twin := kinds.index(kinds[i])) < i:
                    # Only the layout is ever initialised, and tracing all layers takes a second.
                    self.put_variable(
                        "layout", f"layer_{i}", dict(self.get_variable("layout", f"layer_{twin}"))
                    )
                    continue
                else:
                    x, trace = self._block(i, name=f"layer_{i}")(x, i, context, before)
                traces.append(trace)
        if cache:
            layers, memories = (tuple(filter(None, (t[n] for t in traces))) for n in (0, 1))
            cache = Cache(layers, lengths, cache.final_lengths, memories, memory_segments)  # type: ignore[arg-type]
        if c.norm_placement != "post":
            x = Norm(c, name="final_norm")(x)
        self._record(x)
        x = ring.dealt(x, undo=True) if in_ring else x
        return x, cache, [trace.routing for trace in traces if trace.routing]

    @nn.nowrap
    def _record(self, x: Array) -> None:
        if not self.is_initializing():
            self.sow("states", "x", x)  # nothing, unless the caller asks for that collection

    @nn.nowrap
    def _locate(self, x: Array, positions: Array, lengths: Array, view: View) -> tuple[Array, View]:
        c = self.config
        match position := c.position:
            case Rope():
                spectrum = self.spectrum or position.spectrum(c.head_size)
                view = view._replace(rotation=spectrum.rotation(positions, lengths))
            case Sinusoidal():
                x += position(positions, c.width)
            case Learned():
                # From noise, an encoder takes half as long again to find a token's neighbours.
                weight = Weight("table", "RD", (c.max_length, c.width), waves=True)
                x += look_up(weight.declare(self, "positions"), positions)
            case Alibi():
                view = view._replace(bias=SlopeBias.alibi(c.heads))
            case Buckets():
                table = Weight("table", "RN", (position.count, c.heads)).declare(self, "buckets")
                by_distance = gathered(table).astype(jnp.float32)[position.lookup(self.causal)]
                view = view._replace(bias=TableBias(by_distance))
        return x, view

    @nn.nowrap
    def _kind(self, i: int) -> tuple[int | None, bool]:
        """Layer `i`'s window, and whether it has experts."""
        c = self.config
        sparse = c.experts is not None and i not in c.experts.dense_layers
        return None if i in c.global_layers else c.window, sparse

    @nn.nowrap
    def _block(self, i: int, **placement: Any) -> Block:
        block, remat = Block, self.execution.remat
        # A scan would store the float32 values between the products, which XLA otherwise fuses.
        if (remat != "none" or self.execution.scan) and not self.is_initializing():
            policy = jax.checkpoint_policies.save_only_these_names(*_KEPT_BY_REMAT[remat])
            block = nn.remat(Block, policy=policy)
        return block(self.config, self.execution, *self._kind(i), **placement)

    @nn.nowrap
    def _scan(self, x: Array, context: Context) -> tuple[Array, list[Trace]]:
        """Loops over the shortest run of layers that repeats. Parameters are stacked only here."""
        kinds = [self._kind(i) for i in range(self.layers)]
        period = next(
            n for n in range(1, self.layers + 1) if kinds == kinds[:n] * (self.layers // n)
        )
        layers = [self.variables["params"][f"layer_{i}"] for i in range(self.layers)]
        runs = [layers[i : i + period] for i in range(0, self.layers, period)]

        def run(x: Array, inputs: tuple) -> tuple[Array, list[Trace]]:
            first, layers = inputs
            traces = []
            for i, params in enumerate(layers):
                block: Any = self._block(i, parent=None)
                x, trace = block.apply({"params": params}, x, first + i, context, Trace())
                traces.append(Trace(routing=trace.routing))
            return x, traces

        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs)
        inputs: tuple = (jnp.arange(0, self.layers, period), stacked)
        x, traces = jax.lax.scan(run, x, inputs)
        return x, [t for n in range(len(runs)) for t in jax.tree.map(itemgetter(n), traces)]


@jax.jit(static_argnums=0)
def _apply(block: Any, params: Params, *inputs: Any) -> tuple[Array, Trace]:
    """Layers of one kind are traced once, which is most of the wait for a first token."""
    return block.apply({"params": params}, *inputs)
