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
from llm.model.transformer import Transformer, layout_of
from llm.model.weights import Layout, Params, initialise
from llm.objectives.supervised import Objective, Sums
from llm.sharding import ACTIVATION_RULES, WEIGHT_RULES, shards, spec, spec_of
from llm.tokens import Batch
from llm.training.optimizer import Optimizer


class State(NamedTuple):
    params: Params
    """The float32 master weights."""
    optimizer: optax.OptState


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Use it under `jax.set_mesh`."""

    model: Transformer
    objective: Objective
    optimizer: Optimizer
    micro_batch_size: int
    """Rows that one device takes at a time."""

    @property
    def layout(self) -> Layout:
        return layout_of(self.model.config)

    @property
    def _descent(self) -> optax.GradientTransformation:
        return self.optimizer.build(self.layout, self.model.execution.dtype)

    def start(self, params: Params) -> State:
        return State(params, self._descent.init(params))

    def abstract_state(self) -> State:
        mesh = jax.sharding.get_mesh()

        def on_mesh(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = jax.NamedSharding(mesh, x.sharding.spec if x.sharding else jax.P())
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return jax.tree.map(on_mesh, jax.eval_shape(lambda: self.start(initialise(self.layout, 0))))

    def compile(self, state: State, batch: Batch) -> Callable[..., tuple[State, dict[str, Array]]]:
        """`step`, which consumes the state that it is given."""
        step = jax.jit(self.step, donate_argnums=0, compiler_options=hardware.compiler_options())
        return step.lower(state, batch, 0.0).compile()

    def step(self, state: State, batch: Batch, rate: float) -> tuple[State, dict[str, Array]]:
        sums, gradients = self.gradients(state.params, batch)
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
        return State(params, optimizer), metrics | {"grad_norm": norm, "tokens": batch.token_count}

    def gradients(self, params: Params, batch: Batch) -> tuple[Sums, Params]:
        def loss(params: Params, rows: Batch) -> tuple[Array, Sums]:
            sums = self.objective(self.model, params, rows)
            return sums.total, sums

        gradients, sums = self._accumulate(jax.grad(loss, has_aux=True), params, batch)
        return sums, jax.reshard(gradients, jax.tree.map(spec_of, params))

    def evaluate(self, params: Params, batch: Batch) -> Sums:
        return self._accumulate(functools.partial(self.objective, self.model), params, batch)

    def _accumulate(
        self, function: Callable[[Params, Batch], Any], params: Params, batch: Batch
    ) -> Any:
        """The sum of `function` over micro-batches. Data replicas communicate once, at the end."""
        mesh = jax.sharding.get_abstract_mesh().shape
        function = jax.jit(function)  # traced once, for its shapes and for the loop

        def split(x: Array) -> Array:
            """[B, T] to [micro-batches, B, T], leaving each row on its device."""
            rows, places = spec("BT", x.shape)
            shape = (shards(ACTIVATION_RULES["B"][1:]), -1, self.micro_batch_size, x.shape[1])
            x = x.reshape(shape, out_sharding=jax.P(rows, None, None, places)).swapaxes(0, 1)
            return x.reshape(len(x), -1, x.shape[-1], out_sharding=jax.P(None, rows, places))

        def replica(params: Params, batch: Batch) -> Any:
            def add(total: Any, rows: Batch) -> tuple[Any, None]:
                return optax.tree.add(total, function(params, rows)), None

            micro_batches = jax.tree.map(split, batch)
            first = jax.tree.map(lambda x: x[0], micro_batches)
            zeros = optax.tree.zeros_like(jax.eval_shape(function, params, first))
            return jax.lax.scan(add, zeros, micro_batches)[0]

        if mesh["data"] == 1:  # XLA refuses a partial `shard_map` over an axis of size 1
            return replica(params, batch)
        specs = jax.tree.map(lambda weight: weight.spec(WEIGHT_RULES), self.layout)
        return jax.shard_map(
            lambda params, batch: jax.lax.psum(replica(params, batch), "data"),
            in_specs=(jax.P(), jax.P("data")),
            out_specs=jax.P(),
            axis_names={axis for axis, size in mesh.items() if axis == "data" or size == 1},
            check_vma=False,
        )(jax.reshard(params, specs), batch)
