"""Rotary position embeddings and their scalings. Feature i is paired with feature i + H/2."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int

from llm.config import Config, Count

_Factor = Annotated[float, pydantic.Field(ge=1)]


class Rotation(NamedTuple):
    cos: Float[Array, "B T 1 H/2"]
    sin: Float[Array, "B T 1 H/2"]


class Spectrum(NamedTuple):
    """Any scaling as plain numbers, so that one compiled program serves them all."""

    short: Float[np.ndarray, "H/2"]
    long: Float[np.ndarray, "H/2"]
    """The frequencies of a sequence that ends past `original_length`."""
    magnitude: float = 1.0
    original_length: float = 1.0
    growth: float = 0.0
    """How fast theta rises with a sequence's length past the original one."""

    def frequencies(self, lengths: Int[Array, "B T"]) -> Float[Array, "B T H/2"]:
        """`lengths` holds the final length of each token's own sequence."""
        excess = jnp.maximum(lengths[..., None] - self.original_length, 0) / self.original_length
        slowing = (1 + self.growth * excess) ** np.linspace(0, 1, len(self.long), dtype=np.float32)
        return jnp.where(excess > 0, self.long, self.short) / slowing

    def regime(self, lengths: np.ndarray) -> np.ndarray:
        """Equal for final lengths that have the same frequencies."""
        excess = np.maximum(lengths - self.original_length, 0)
        return excess if self.growth else (excess > 0) & (self.long != self.short).any()

    @property
    def follows_length(self) -> bool:
        return bool(self.regime(np.array(np.inf)))

    def rotation(self, positions: Int[Array, "B T"], lengths: Array) -> Rotation:
        """Always in float32: bfloat16 cannot tell position 257 from 256."""
        angles = positions[..., None].astype(jnp.float32) * self.frequencies(lengths)
        waves = (self.magnitude * wave(angles[:, :, None]) for wave in (jnp.cos, jnp.sin))
        # Or XLA would compute them again for each head of each layer.
        return jax.lax.optimization_barrier(Rotation(*waves))


class _Scaling(Config):
    factor: _Factor

    def divisors(self, frequencies: np.ndarray) -> Any:
        """What each frequency is divided by."""
        return self.factor

    def spectrum(self, frequencies: np.ndarray) -> Spectrum:
        scaled = frequencies / self.divisors(frequencies)
        return Spectrum(scaled, scaled, self.magnitude)

    @property
    def magnitude(self) -> float:
        """What cos and sin are multiplied by."""
        return 1.0

    def _blend(self, slowed: np.ndarray) -> np.ndarray:
        """Divisors for frequencies of which the part `slowed` is interpolated."""
        slowed = slowed.clip(0, 1)
        return 1 / (1 - slowed + slowed / self.factor)


class Linear(_Scaling):
    """Position interpolation."""

    type: Literal["linear"] = "linear"
    original_length: Count | None = None
    """Changes nothing. It is kept for a scaling that replaces this one."""


class Ntk(_Scaling):
    """Raises theta so far that the lowest frequency is divided by the factor."""

    type: Literal["ntk"] = "ntk"
    original_length: Count | None = None

    def divisors(self, frequencies: np.ndarray) -> Any:
        return self.factor ** np.linspace(0, 1, len(frequencies))


class Dynamic(_Scaling):
    """Raises theta as far as a sequence's final length needs."""

    type: Literal["dynamic"] = "dynamic"
    original_length: Count

    def spectrum(self, frequencies: np.ndarray) -> Spectrum:
        return Spectrum(frequencies, frequencies, 1.0, self.original_length, self.factor)


class Yarn(_Scaling):
    type: Literal["yarn"] = "yarn"
    original_length: Count
    beta_fast: pydantic.PositiveFloat = 32
    beta_slow: pydantic.PositiveFloat = 1
    attention_factor: pydantic.PositiveFloat | None = None
    truncate: bool = True

    def divisors(self, frequencies: np.ndarray) -> Any:
        # Checkpoints ramp over the pair's index, where the paper's text ramps over its turns.
        def pair_with(turns: float) -> float:
            return math.log(2 * math.pi * turns / self.original_length, frequencies[1])

        low, high = pair_with(self.beta_fast), pair_with(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
        return self._blend((np.arange(len(frequencies)) - low) / (high - low or 0.001))

    @property
    def magnitude(self) -> float:
        return self.attention_factor or 1 + 0.1 * math.log(self.factor)


class Llama3(_Scaling):
    type: Literal["llama3"] = "llama3"
    original_length: Count
    low_freq_factor: pydantic.PositiveFloat = 1
    high_freq_factor: pydantic.PositiveFloat = 4

    def divisors(self, frequencies: np.ndarray) -> Any:
        turns = self.original_length * frequencies / (2 * math.pi)
        span = self.high_freq_factor - self.low_freq_factor
        return self._blend((self.high_freq_factor - turns) / (span or 1e-9))


class LongRope(_Scaling):
    type: Literal["longrope"] = "longrope"
    original_length: int = pydantic.Field(gt=1)
    short_factor: tuple[pydantic.PositiveFloat, ...]
    long_factor: tuple[pydantic.PositiveFloat, ...]
    attention_factor: pydantic.PositiveFloat | None = None

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        usual = math.sqrt(1 + math.log(self.factor, self.original_length))
        vars(self).update(attention_factor=self.attention_factor or usual)
        return self

    def spectrum(self, frequencies: np.ndarray) -> Spectrum:
        short, long = frequencies / self.short_factor, frequencies / self.long_factor
        return Spectrum(short, long, self.magnitude, self.original_length)

    @property
    def magnitude(self) -> float:
        return self.attention_factor or 1.0


Scaling = Annotated[
    Linear | Ntk | Dynamic | Yarn | Llama3 | LongRope, pydantic.Field(discriminator="type")
]


class Rope(Config):
    type: Literal["rope"] = "rope"
    theta: float = pydantic.Field(default=10_000.0, gt=1)
    scaling: Scaling | None = None

    def check(self, head_size: int) -> None:
        if head_size % 2 or (self.scaling and head_size < 4):
            raise ValueError(f"RoPE needs an even head_size (from 4 if scaled), not {head_size}")
        if isinstance(self.scaling, LongRope):
            sizes = {len(self.scaling.short_factor), len(self.scaling.long_factor)}
            if sizes != {head_size // 2}:
                raise ValueError(f"short_factor and long_factor need {head_size // 2} values each")

    def portable(self, head_size: int) -> Rope:
        """The same rotation, in the terms that other libraries know."""
        if isinstance(self.scaling, Linear):
            return self.replace(scaling=Linear(factor=self.scaling.factor))
        if not isinstance(self.scaling, Ntk):
            return self
        return Rope(theta=self.theta * self.scaling.factor ** (head_size / (head_size - 2)))

    def spectrum(self, head_size: int) -> Spectrum:
        plain = self.theta ** -(np.arange(0, head_size, 2) / head_size)
        found = self.scaling.spectrum(plain) if self.scaling else Spectrum(plain, plain)
        return Spectrum._make(np.asarray(value, np.float32) for value in found)


def rotate(x: Float[Array, "B T N H"], by: Rotation) -> Float[Array, "B T N H"]:
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    halves = [first * by.cos - second * by.sin, second * by.cos + first * by.sin]
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)
