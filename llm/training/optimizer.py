"""Optimizers and learning-rate schedules."""

import math
from typing import Annotated, Literal

import jax
import optax
import pydantic

from llm.config import Config, Fraction, default_type
from llm.model.weights import Layout, Params, Weight
from llm.sharding import spec_of

_Beta = Annotated[float, pydantic.Field(ge=0, lt=1)]


class _Schedule(Config):
    warmup_steps: pydantic.NonNegativeInt | None = None
    """By default a twentieth of the run, and at most 2,000."""
    final_fraction: Fraction = 0.1
    """The last step's learning rate, as a part of the peak."""

    def factor(self, step: int, steps: int) -> float:
        """The learning rate of `step` (counted from 1), as a part of the peak."""
        warmup = min(steps // 20, 2000) if self.warmup_steps is None else self.warmup_steps
        peak = max(warmup, 1)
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

    def _left(self, step: int, peak: int, steps: int) -> float:
        last_stable = max(peak, steps - round(self.decay_fraction * steps))
        return 1.0 if step <= last_stable else super()._left(step, last_stable, steps)


Schedule = Annotated[
    Cosine | Linear | WarmupStableDecay, pydantic.Field(discriminator="type"), default_type("wsd")
]


class _Optimizer(Config):
    learning_rate: pydantic.PositiveFloat = 1e-3
    schedule: Schedule = WarmupStableDecay()
    weight_decay: pydantic.NonNegativeFloat = 0.1
    clip_norm: pydantic.PositiveFloat | None = 1.0
    beta1: _Beta = 0.9
    beta2: _Beta = 0.95
    eps: pydantic.PositiveFloat = 1e-8

    def build(self, layout: Layout) -> optax.GradientTransformation:
        """Gives the direction of descent. The step clips before it, and scales after it."""
        decays = jax.tree.map(lambda weight: weight.kind != "vector", layout)
        decay = optax.add_decayed_weights(self.weight_decay, decays)
        return optax.named_chain(("direction", self._direction(layout)), ("decay", decay))

    def _direction(self, layout: Layout) -> optax.GradientTransformation:
        return optax.scale_by_adam(self.beta1, self.beta2, self.eps)


class AdamW(_Optimizer):
    type: Literal["adamw"] = "adamw"


class Muon(_Optimizer):
    """Orthogonalised momentum for the layers' matrices; AdamW for tables and norms."""

    type: Literal["muon"] = "muon"
    momentum: _Beta = 0.95

    def _direction(self, layout: Layout) -> optax.GradientTransformation:
        def matrices(updates: Params) -> Layout:
            """The layout, cut down to the part that `optax.partition` hands over."""
            return jax.tree.map(lambda w, u: w if w.kind == "matrix" else u, layout, updates)

        def rescale(updates: Params, _: Params | None) -> Params:
            return jax.tree.map(lambda u, w: u * _adam_like_scale(w), updates, matrices(updates))

        muon = optax.contrib.scale_by_muon(
            beta=self.momentum,
            weight_dimension_numbers=lambda updates: jax.tree.map(_muon_axes, matrices(updates)),
        )
        parts = {
            "muon": optax.chain(_on_automatic_axes(muon), optax.stateless(rescale)),
            "adam": super()._direction(layout),
        }
        labels = jax.tree.map(lambda w: "muon" if w.kind == "matrix" else "adam", layout)
        return optax.partition(parts, labels)


Optimizer = Annotated[AdamW | Muon, pydantic.Field(discriminator="type"), default_type("adamw")]


def _muon_axes(weight: Weight) -> optax.contrib.MuonDimensionNumbers:
    """Each expert's matrix is orthogonalised alone."""
    axes = [(i, d in weight.inputs) for i, d in enumerate(weight.dimensions) if d != "E"]
    inputs, outputs = (tuple(i for i, side in axes if side is wanted) for wanted in (True, False))
    return optax.contrib.MuonDimensionNumbers(inputs, outputs)


def _adam_like_scale(weight: Weight) -> float:
    """Gives an orthogonal update AdamW's usual RMS of 0.2, so one learning rate serves both."""
    return 0.2 * max(math.prod(weight.shape[i] for i in side) for side in _muon_axes(weight)) ** 0.5


def _on_automatic_axes(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Newton-Schulz contracts sharded dimensions, whose placement optax does not spell out."""

    def update(updates: Params, state: optax.OptState, _: Params | None = None) -> tuple:
        specs = jax.tree.map(spec_of, (updates, state))
        return jax.sharding.auto_axes(inner.update, out_sharding=specs)(updates, state)

    return optax.GradientTransformation(inner.init, update)
