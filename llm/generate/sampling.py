"""From logits to the distribution that is sampled."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Bool, Float

from llm import hardware
from llm.config import Config, Fraction

_SHORTLIST = 256
"""So many tokens usually hold all that top-k and top-p keep, and a CPU finds them in one pass."""


class Sampler(NamedTuple):
    """None stands for off, so that other values of a setting compile nothing."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    penalty: float | None

    def log_probabilities(
        self, logits: Float[Array, "... V"], seen: Bool[Array, "... V"] | None = None
    ) -> Float[Array, "... V"]:
        """The penalty, temperature, top-k, top-p and min-p. Ties with the last one kept stay."""
        logits = self.penalised(logits, seen)
        if self.temperature is None:
            best = jnp.arange(logits.shape[-1]) == likeliest(logits)[..., None]
            return jnp.where(best, 0.0, -jnp.inf)
        gaps = (logits.max(-1, keepdims=True) - logits) / self.temperature
        if self.top_k is not None:
            gaps = _nearest(gaps, jnp.ones_like(gaps, jnp.int32), self.top_k)
        if self.top_p is not None:
            gaps = _nearest(gaps, jax.nn.softmax(-gaps), self.top_p)
        if self.min_p is not None:
            gaps = jnp.where(gaps <= -jnp.log(self.min_p), gaps, jnp.inf)
        return jax.nn.log_softmax(-gaps)

    def penalised(self, logits: Array, seen: Array | None) -> Array:
        if self.penalty is None or seen is None:
            return logits
        lowered = jnp.where(logits > 0, logits / self.penalty, logits * self.penalty)
        return jnp.where(seen, lowered, logits)


def likeliest(logits: Float[Array, "... V"]) -> Array:
    """`argmax` as two plain reductions, which a CPU vectorises."""
    places = jnp.arange(logits.shape[-1], dtype=jnp.float32)
    best = jnp.where(logits < logits.max(-1, keepdims=True), jnp.inf, places)
    return best.min(-1).astype(jnp.int32)


def _nearest(gaps: Array, weights: Array, wanted: float) -> Array:
    """Keeps the smallest gaps whose weights reach `wanted`, and makes the others infinite."""
    if hardware.on_cpu() and gaps.shape[-1] > 8 * _SHORTLIST:
        negated, places = jax.lax.top_k(-gaps, _SHORTLIST)
        listed = jnp.take_along_axis(weights, places, -1)
        bound = jax.lax.cond(
            (listed.sum(-1) >= wanted).all(),
            lambda: _bound(-negated, listed, wanted),
            lambda: _bound(gaps, weights, wanted),
        )
    else:
        bound = _bound(gaps, weights, wanted)
    return jnp.where(_bits(gaps) <= bound, gaps, jnp.inf)


def _bound(gaps: Array, weights: Array, wanted: float) -> Array:
    """The bits of the last gap to keep, by bisection, which does without a slow sort."""
    bits = _bits(gaps)

    def refine(place: Array, bound: Array) -> Array:
        higher = bound | 1 << 30 - place
        short = jnp.where(bits < higher, weights, 0).sum(-1, keepdims=True) < wanted
        return jnp.where(short, higher, bound)

    return jax.lax.fori_loop(0, 31, refine, jnp.zeros_like(bits[..., :1]))


def _bits(gaps: Array) -> Array:
    """Floats from zero up are ordered as their bits are."""
    return jax.lax.bitcast_convert_type(abs(gaps), jnp.int32)


class Sampling(Config):
    temperature: pydantic.NonNegativeFloat = 1.0
    """0 always takes the likeliest token."""
    top_k: int | None = pydantic.Field(default=None, ge=0, lt=2**31)
    """0 keeps all."""
    top_p: float = pydantic.Field(default=1.0, gt=0, le=1)
    min_p: Fraction = 0.0
    repetition_penalty: float = pydantic.Field(default=1.0, ge=1e-3, le=1e3)

    @property
    def sampler(self) -> Sampler:
        penalty = None if self.repetition_penalty == 1 else self.repetition_penalty
        if self.temperature < 1e-30:  # float32 could not divide by it
            return Sampler(None, None, None, None, penalty)
        top_p = None if self.top_p == 1 else self.top_p
        return Sampler(
            min(self.temperature, 1e30), self.top_k or None, top_p, self.min_p or None, penalty
        )
