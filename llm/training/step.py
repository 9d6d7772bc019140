"""The training step and the evaluation step, as pure functions for `jax.jit`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from llm import hardware
from llm.model.lora import Adapter, joined
from llm.model.transformer import Transformer, layout_of
from llm.model.weights import Layout, Params, Weight, abstract, initialise
from llm.objectives.base import BaseObjective, Sums
from llm.sharding import ACTIVATION_RULES, WEIGHT_RULES, gathered, place, shards, spec, spec_of
from llm.tokens import Batch
from llm.training.optimizer import Optimizer


class State(NamedTuple):
    params: Params
    """The float32 master weights."""
    optimizer: optax.OptState
    frozen: Params | None = None
    """What adapters leave as it is."""


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Use it under `jax.set_mesh`."""

    model: Transformer
    objective: BaseObjective
    optimizer: Optimizer
    micro_batch_size: int
    """Rows that one device takes at a time."""
    adapter: Adapter | None = None

    @property
    def layout(self) -> Layout:
        """Of what is trained."""
        config = self.model.config
        own = self.adapter.trained_layout(config) if self.adapter else layout_of(config)
        return own | self.objective.own_layout(config)

    @property
    def frozen_layout(self) -> Layout:
        return self.adapter.frozen_layout(self.model.config) if self.adapter else {}

    @property
    def compiler_options(self) -> dict[str, Any]:
        return hardware.compiler_options(hoist=not self.adapter)

    @property
    def _descent(self) -> optax.GradientTransformation:
        return self.optimizer.build(self.layout, self.model.execution.dtype)

    def start(self, params: Params, frozen: Params | None = None) -> State:
        return State(params, self._descent.init(params), frozen)

    def abstract_state(self) -> State:
        mesh = jax.sharding.get_mesh()

        def on_mesh(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = jax.NamedSharding(mesh, x.sharding.spec if x.sharding else jax.P())
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        state = jax.eval_shape(lambda: self.start(initialise(self.layout, 0)))
        frozen = self.adapter and abstract(self.frozen_layout, self.adapter.dtype, mesh)
        return jax.tree.map(on_mesh, state)._replace(frozen=frozen)

    def compile(self, state: State, batch: Batch) -> Callable[..., tuple[State, dict[str, Array]]]:
        """`step`, which consumes the state that it is given."""
        step = jax.jit(self._update, donate_argnums=0, compiler_options=self.compiler_options)
        update = step.lower(state._replace(frozen=None), state.frozen, batch, 0.0).compile()

        def call(state: State, batch: Batch, rate: float) -> tuple[State, dict[str, Array]]:
            after, figures = update(state._replace(frozen=None), state.frozen, batch, rate)
            return after._replace(frozen=state.frozen), figures

        call.compiled = update  # type: ignore[attr-defined]
        return call

    def _update(self, state: State, frozen: Params | None, batch: Batch, rate: float) -> tuple:
        """The frozen weights stay out of the result, since a reference may share them."""
        state, figures = self.step(state._replace(frozen=frozen), batch, rate)
        return state._replace(frozen=None), figures

    def step(self, state: State, batch: Batch, rate: float) -> tuple[State, dict[str, Array]]:
        sums, gradients = self.gradients(state.params, batch, state.frozen)
        # Dividing here, once, makes the result independent of how the batch was split.
        scale = 1 / jnp.where(sums.weight > 0, sums.weight, 1)
        norm = optax.tree.norm(gradients) * scale
        metrics = {name: value * scale for name, value in sums.metrics.items()}
        if limit := self.optimizer.clip_norm:
            scale *= limit / jnp.maximum(norm, limit)
        direction, optimizer = self._descent.update(
            optax.tree.scale(scale, gradients), state.optimizer, state.params
        )
        params = optax.tree.add_scale(state.params, -rate, direction)
        metrics |= {"grad_norm": norm, "tokens": batch.token_count}
        return State(params, optimizer, state.frozen), metrics

    def gradients(
        self, params: Params, batch: Batch, frozen: Params | None = None
    ) -> tuple[Sums, Params]:
        def loss(params: Params, frozen: Params | None, rows: Batch) -> tuple[Array, Sums]:
            sums = self._sums(params, frozen, rows)
            return sums.total, sums

        gradients, sums = self._accumulate(jax.grad(loss, has_aux=True), params, frozen, batch)
        return sums, jax.reshard(gradients, jax.tree.map(spec_of, params))

    def evaluate(self, params: Params, batch: Batch, frozen: Params | None = None) -> Sums:
        return self._accumulate(self._sums, params, frozen, batch)

    def running(self, state: State) -> Params:
        """The weights for inference, rounded. They outlast the next step."""
        return joined(state.frozen, _rounded(self, state.params))

    def measure(self, running: Params, batch: Batch) -> Any:
        """The objective's arrays for one micro-batch, whole on every device."""
        measure = functools.partial(self.objective.measure, self.model)
        return jax.tree.map(gathered, _on_replicas(measure, jax.P("data"))(running, batch))

    def _scaled(self, params: Params) -> Params:
        return self.adapter.scaled(params) if self.adapter else params

    def _sums(self, params: Params, frozen: Params | None, rows: Batch) -> Sums:
        return self.objective(self.model, joined(frozen, self._scaled(params)), rows)

    def _accumulate(
        self, function: Callable[..., Any], params: Params, frozen: Params | None, batch: Batch
    ) -> Any:
        """The sum of `function` over micro-batches. Data replicas communicate once, at the end."""
        function = jax.jit(function)  # traced once, for its shapes and for the loop
        if self.objective.has_reference and self.model.execution.dtype == "bfloat16":
            params = params if self.adapter else jax.tree.map(_as_measured, params, self.layout)

        def split(x: Array) -> Array:
            """[B, T] to [micro-batches, B, T], leaving each row on its device."""
            rows, places = spec("BT", x.shape)
            shape = (shards(ACTIVATION_RULES["B"][1:]), -1, self.micro_batch_size, x.shape[1])
            x = x.reshape(shape, out_sharding=jax.P(rows, None, None, places)).swapaxes(0, 1)
            return x.reshape(len(x), -1, x.shape[-1], out_sharding=jax.P(None, rows, places))

        def replica(weights: tuple, batch: Batch) -> Any:
            def add(n: Array, total: Any) -> Any:
                return optax.tree.add(total, function(*weights, micro_batch(n)))

            def micro_batch(n: Array | int) -> Batch:
                return jax.tree.map(lambda x: x[n], micro_batches)

            micro_batches = jax.tree.map(split, batch)
            count: Any = len(micro_batches.weights)
            if self.objective.ragged:
                count = (micro_batches.weights.any((1, 2)) * jnp.arange(1, count + 1)).max()
            zeros = optax.tree.zeros_like(jax.eval_shape(function, *weights, micro_batch(0)))
            total = jax.lax.fori_loop(0, count, add, zeros)
            return jax.lax.psum(total, "data") if shards(("data",)) > 1 else total

        if shards(("data",)) > 1:
            params = jax.reshard(params, jax.tree.map(lambda w: w.spec(WEIGHT_RULES), self.layout))
        return _on_replicas(replica, jax.P())((params, frozen), batch)


def _as_measured(x: Array, weight: Weight) -> Array:
    """No product rounds tables and routers, but the reference and the sampler have them rounded."""
    is_router = weight.kind == "matrix" and "R" in weight.dimensions
    return jax.lax.reduce_precision(x, 8, 7) if is_router or weight.kind == "table" else x


def _on_replicas(function: Callable[[Any, Batch], Any], results: jax.P) -> Callable[..., Any]:
    """Each data replica runs `function` with all the weights and its own rows."""
    mesh = jax.sharding.get_abstract_mesh().shape
    if mesh["data"] == 1:  # XLA refuses a partial `shard_map` over an axis of size 1
        return function
    return jax.shard_map(
        function,
        in_specs=(jax.P(), jax.P("data")),
        out_specs=results,
        axis_names={axis for axis, size in mesh.items() if axis == "data" or size == 1},
        check_vma=False,
    )


@jax.jit(static_argnums=0)
def _rounded(trainer: Trainer, params: Params) -> Params:
    dtype = trainer.model.execution.dtype
    return jax.tree.map(
        lambda x, w: place(jnp.array(x, w.dtype(dtype)), w.spec(WEIGHT_RULES)),
        trainer._scaled(params),
        trainer.layout,
    )
