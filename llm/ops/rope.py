"""Rotary position embeddings and their scalings. Feature i is paired with feature i + H/2."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int

from llm.config import Config, Count

_Factor = Annotated[float, pydantic.Field(ge=1)]


class _Scaling(Config):
    factor: _Factor

    def divisors(self, frequencies: np.ndarray, lengths: Array) -> Any:
        """What each frequency is divided by: [H/2], or [B, T, H/2] if `lengths` matter."""
        return self.factor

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

    def divisors(self, frequencies: np.ndarray, lengths: Array) -> Any:
        return self.factor ** np.linspace(0, 1, len(frequencies))


class Dynamic(_Scaling):
    """Raises theta as far as a sequence's final length needs."""

    type: Literal["dynamic"] = "dynamic"
    original_length: Count

    def divisors(self, frequencies: np.ndarray, lengths: Array) -> Any:
        excess = jnp.maximum(lengths[..., None] / self.original_length - 1, 0)
        return (1 + self.factor * excess) ** np.linspace(0, 1, len(frequencies), dtype=np.float32)


class Yarn(_Scaling):
    type: Literal["yarn"] = "yarn"
    original_length: Count
    beta_fast: pydantic.PositiveFloat = 32
    beta_slow: pydantic.PositiveFloat = 1
    attention_factor: pydantic.PositiveFloat | None = None
    truncate: bool = True

    def divisors(self, frequencies: np.ndarray, lengths: Array) -> Any:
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

    def divisors(self, frequencies: np.ndarray, lengths: Array) -> Any:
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

    def divisors(self, frequencies: np.ndarray, lengths: Array) -> Any:
        long = lengths[..., None] > self.original_length
        return jnp.where(long, jnp.array(self.long_factor), jnp.array(self.short_factor))

    @property
    def magnitude(self) -> float:
        return self.attention_factor or 1.0


Scaling = Annotated[
    Linear | Ntk | Dynamic | Yarn | Llama3 | LongRope, pydantic.Field(discriminator="type")
]


class Rotation(NamedTuple):
    cos: Float[Array, "B T 1 H/2"]
    sin: Float[Array, "B T 1 H/2"]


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

    def portable(self, head_size: int) -> "Rope":
        """The same rotation, in the terms that other libraries know."""
        if isinstance(self.scaling, Linear):
            return self.replace(scaling=Linear(factor=self.scaling.factor))
        if not isinstance(self.scaling, Ntk):
            return self
        return Rope(theta=self.theta * self.scaling.factor ** (head_size / (head_size - 2)))

    def frequencies(self, head_size: int, lengths: Int[Array, "B T"]) -> Array:
        """`lengths` holds the final length of each token's own sequence."""
        plain = self.theta ** -(np.arange(0, head_size, 2) / head_size)
        divisors = self.scaling.divisors(plain, lengths) if self.scaling else 1
        return jnp.asarray(plain / divisors, jnp.float32)

    def rotation(self, head_size: int, positions: Int[Array, "B T"], lengths: Array) -> Rotation:
        """Always in float32: bfloat16 cannot tell position 257 from 256."""
        angles = positions[..., None].astype(jnp.float32) * self.frequencies(head_size, lengths)
        magnitude = self.scaling.magnitude if self.scaling else 1
        return Rotation(*(magnitude * wave(angles[:, :, None]) for wave in (jnp.cos, jnp.sin)))


def rotate(x: Float[Array, "B T N H"], by: Rotation) -> Float[Array, "B T N H"]:
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    halves = [first * by.cos - second * by.sin, second * by.cos + first * by.sin]
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)
