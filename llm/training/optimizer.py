"""Optimizers and learning-rate schedules."""

import math
from typing import Annotated, Literal

import jax
import optax
import pydantic

from llm.config import Config, Fraction, default_type
from llm.model.weights import Layout
from llm.training.muon import orthogonalised

_Beta = Annotated[float, pydantic.Field(ge=0, lt=1)]


class _Schedule(Config):
    warmup_steps: pydantic.NonNegativeInt | None = None
    """By default a twentieth of the run, and at most 2,000."""
    final_fraction: Fraction = 0.1
    """The last step's learning rate, as a part of the peak."""

    def warmup(self, steps: int) -> int:
        return min(steps // 20, 2000) if self.warmup_steps is None else self.warmup_steps

    def factor(self, step: int, steps: int) -> float:
        """The learning rate of `step` (counted from 1), as a part of the peak."""
        peak = max(self.warmup(steps), 1)
        if step <= peak:
            return step / peak
        return self.final_fraction + (1 - self.final_fraction) * self._left(step, peak, steps)

    def _left(self, step: int, peak: int, steps: int) -> float:
        """Falls from 1 at step `peak` to 0 at the last step."""
        return (steps - step) / (steps - peak)


class Linear(_Schedule):
    type: Literal["linear"] = "linear"


class Cosine(_Schedule):
    type: Literal["cosine"] = "cosine"

    def _left(self, step: int, peak: int, steps: int) -> float:
        return (1 - math.cos(math.pi * super()._left(step, peak, steps))) / 2


class WarmupStableDecay(_Schedule):
    type: Literal["wsd"] = "wsd"
    decay_fraction: Fraction = 0.2
    """The last part of the run, in which the rate falls linearly."""

    def last_stable(self, steps: int) -> int:
        return max(self.warmup(steps), 1, steps - round(self.decay_fraction * steps))

    def _left(self, step: int, peak: int, steps: int) -> float:
        last_stable = self.last_stable(steps)
        return 1.0 if step <= last_stable else super()._left(step, last_stable, steps)


Schedule = Annotated[
    Cosine | Linear | WarmupStableDecay, pydantic.Field(discriminator="type"), default_type("wsd")
]


class _Optimizer(Config):
    learning_rate: pydantic.PositiveFloat = 1e-3
    """The peak."""
    table_factor: pydantic.PositiveFloat = 1.0
    """Multiplies the rate of embeddings and other tables, but not their decay."""
    schedule: Schedule = WarmupStableDecay()
    weight_decay: pydantic.NonNegativeFloat = 0.1
    """Not on norms and biases."""
    clip_norm: pydantic.PositiveFloat | None = 1.0
    """Of all gradients together. `null` turns clipping off."""
    beta1: _Beta = 0.9
    beta2: _Beta = 0.95
    eps: pydantic.PositiveFloat = 1e-8

    def build(self, layout: Layout, dtype: str) -> optax.GradientTransformation:
        """Gives the direction of descent. The step clips before it, and scales after it."""
        decays = jax.tree.map(lambda weight: weight.kind != "vector", layout)
        decay = optax.add_decayed_weights(self.weight_decay, decays)
        tables = jax.tree.map(lambda weight: weight.kind == "table", layout)
        return optax.named_chain(
            ("direction", self._direction(layout, dtype)),
            ("tables", optax.masked(optax.scale(self.table_factor), tables)),
            ("decay", decay),
        )

    def _direction(self, layout: Layout, dtype: str) -> optax.GradientTransformation:
        return optax.scale_by_adam(self.beta1, self.beta2, self.eps)


class AdamW(_Optimizer):
    type: Literal["adamw"] = "adamw"


class Muon(_Optimizer):
    """Orthogonalised momentum for the layers' matrices; AdamW for tables and norms."""

    type: Literal["muon"] = "muon"
    momentum: _Beta = 0.95

    def _direction(self, layout: Layout, dtype: str) -> optax.GradientTransformation:
        orthogonalise = optax.stateless(lambda updates, _: orthogonalised(updates, layout, dtype))
        parts = {
            "muon": optax.chain(optax.trace(self.momentum, nesterov=True), orthogonalise),
            "adam": super()._direction(layout, dtype),
        }
        labels = jax.tree.map(lambda w: "muon" if w.kind == "matrix" else "adam", layout)
        return optax.partition(parts, labels)


Optimizer = Annotated[AdamW | Muon, pydantic.Field(discriminator="type"), default_type("adamw")]
