"""The ways to tell a model where its tokens are: in embeddings, by rotation, or as a bias."""

import dataclasses
import math
from typing import Annotated, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int

from llm.config import Config, default_type
from llm.ops.rope import Rope


class NoPositions(Config):
    type: Literal["none"] = "none"


class Learned(Config):
    """A table of `max_length` rows, added to the embeddings."""

    type: Literal["learned"] = "learned"


class Sinusoidal(Config):
    type: Literal["sinusoidal"] = "sinusoidal"

    def __call__(self, positions: Int[Array, "B T"], width: int) -> Float[Array, "B T D"]:
        """Sines in the even features and cosines in the odd ones."""
        pair, odd = np.divmod(np.arange(width), 2)
        angles = positions[..., None] * np.float32(10_000 ** (-2 * pair / width))
        return jnp.where(odd == 1, jnp.cos(angles), jnp.sin(angles))


class Alibi(Config):
    type: Literal["alibi"] = "alibi"


class Buckets(Config):
    """A learned bias for each head and range of distances. The ranges widen logarithmically."""

    type: Literal["buckets"] = "buckets"
    count: int = pydantic.Field(default=32, ge=4, le=4096)
    max_distance: int = pydantic.Field(default=128, gt=2, le=1 << 20)

    def lookup(self, causal: bool) -> np.ndarray:
        """The bucket of each distance from -max_distance to max_distance."""
        distance = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.count if causal else self.count // 2
        size, exact = (distance.clip(0) if causal else abs(distance)), count // 2
        # In float32, like the code that trained the checkpoints: some distances lie on an edge.
        growth = np.log(np.float32(size.clip(1)) / exact) / math.log(self.max_distance / exact)
        wide = np.minimum(exact + (growth * (count - exact)).astype(int), count - 1)
        return np.where(size < exact, size, wide) + (0 if causal else count * (distance < 0))


Position = Annotated[
    Rope | Learned | Sinusoidal | Alibi | Buckets | NoPositions,
    pydantic.Field(discriminator="type"),
    default_type("rope"),
]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SlopeBias:
    """Like any bias, it maps distances [...] (query less key) to logits [..., N]."""

    slopes: Float[Array, "1 N"]

    @classmethod
    def alibi(cls, heads: int) -> Self:
        whole = 1 << heads.bit_length() - 1
        # Heads beyond a power of two take the slopes that lie between the others'.
        steps = np.append(np.arange(1, whole + 1), np.arange(heads - whole) + 0.5)
        return cls(jnp.float32(2 ** (-8 * steps[None] / whole)))

    def __call__(self, distance: Array) -> Array:
        return -abs(distance)[..., None] * jax.lax.stop_gradient(self.slopes[0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TableBias:
    table: Float[Array, "distances N"]
    """Distance 0 is in the middle. Those past the ends share the ends' values."""

    def __call__(self, distance: Array) -> Array:
        reach = len(self.table) // 2
        return self.table[distance.clip(-reach, reach) + reach]


def sequence_lengths(segments: Int[Array, "B T"], positions: Int[Array, "B T"]) -> Array:
    """The length of the segment that each token is in."""
    index = jnp.arange(segments.shape[1])
    last = (segments != jnp.roll(segments, -1, axis=1)) | (index == index[-1])
    ends = jax.lax.cummin(jnp.where(last, index, len(index)), axis=1, reverse=True)
    return positions + ends - index + 1
