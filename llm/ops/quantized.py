"""Matrices of 8 or 4-bit integers, with a scale for each group of 32 inputs of each output.

The integers are packed into 32-bit words along the inputs, with the outputs last. A vector unit
then unpacks one input's weights for many outputs with two shifts.
"""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from llm.sharding import anyhow

GROUP = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """One matrix, or a stack of experts'."""

    words: Int[Array, "*E groups bits outputs"]
    scales: Float[Array, "*E groups outputs"]
    inputs: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    outputs: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    inputs_first: bool = dataclasses.field(metadata={"static": True})
    """In the weight that this stands for."""

    @property
    def shape(self) -> tuple[int, ...]:
        own = self.inputs + self.outputs if self.inputs_first else self.outputs + self.inputs
        return self.scales.shape[:-2] + own

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: Any) -> Self:
        return jax.tree.map(lambda x: x[expert], self)

    def integers(self, place: int, *expert: Array) -> Float[Array, "groups outputs"]:
        """Of one place in every group."""
        word, offset = divmod(place * (bits := self.words.shape[-2]), 32)
        return _field(self.words[*expert, :, word], offset, bits)

    def matrix(self, dtype: DTypeLike) -> Float[Array, "inputs outputs"]:
        bits = self.words.shape[-2]
        fields = _field(self.words[:, :, None], jnp.arange(0, 32, bits)[:, None], bits)
        whole = (fields * self.scales[:, None, None]).astype(dtype).reshape(-1, fields.shape[-1])
        return whole[: math.prod(self.inputs)]

    def array(self, dtype: DTypeLike) -> Array:
        """The weight that it stands for."""
        matrix = self.matrix(dtype)
        return (matrix if self.inputs_first else matrix.T).reshape(self.shape)

    def whole(self, dtype: DTypeLike, dimensions: str) -> Array:
        """That array, placed as one with these dimensions is for use."""
        return anyhow(lambda weight: weight.array(dtype), dimensions, self.shape)(self)

    def rows(self, ids: Int[Array, "B T"]) -> Float[Array, "B T D"]:
        """Of a table, on one device."""

        def pick(x: Array) -> Array:
            """For `x[..., ids]`, XLA:CPU would transpose the whole table."""
            starts = jnp.arange(0, x.size, x.shape[-1]).reshape(*x.shape[:-1], 1)
            return x.ravel()[starts + ids.ravel()]

        return jax.tree.map(pick, self).matrix(jnp.float32).T.reshape(*ids.shape, -1)


def _field(words: Array, offset: Any, bits: int) -> Array:
    return ((words << (32 - bits - offset)) >> (32 - bits)).astype(jnp.float32)


def quantize(matrix: Float[Array, "inputs outputs"], bits: int) -> tuple[Array, Array]:
    """The words and the scales."""
    padded = jnp.pad(matrix.astype(jnp.float32), [(0, -len(matrix) % GROUP), (0, 0)])
    groups, limit = padded.reshape(-1, GROUP, matrix.shape[1]), 2 ** (bits - 1)

    def rounded(scales: Array) -> Array:
        return jnp.round(groups / jnp.where(scales == 0, 1, scales)).clip(-limit, limit - 1)

    # There is one more negative integer than positive, so the largest weight gets that sign.
    high, low = groups.max(1, keepdims=True), groups.min(1, keepdims=True)
    scales = -jnp.where(high > -low, high, low) / limit
    if bits == 4:
        scales = _searched(groups, scales, rounded)
    scales = scales.astype(jnp.bfloat16)
    fields = rounded(scales).astype(jnp.int32).reshape(len(groups), bits, -1, matrix.shape[1])
    shifted = ((fields[:, :, n] & 2**bits - 1) << n * bits for n in range(32 // bits))
    return functools.reduce(jnp.bitwise_or, shifted), scales[:, 0]


def _searched(groups: Array, first: Array, rounded: Any) -> Array:
    """Of several roundings, each with its least-squares scale, the one with the least error."""
    importance = abs(groups) + jnp.sqrt((groups**2).mean(1, keepdims=True))

    def attempt(best: tuple[Array, Array], stretch: Array) -> tuple[tuple[Array, Array], None]:
        integers = rounded(first * stretch)
        fit, size = ((importance * integers * x).sum(1, keepdims=True) for x in (groups, integers))
        scales = fit / jnp.where(size == 0, 1, size)
        better = scales * fit > best[1]
        return (jnp.where(better, scales, best[0]), jnp.maximum(scales * fit, best[1])), None

    return jax.lax.scan(attempt, (first, jnp.zeros_like(first)), jnp.linspace(0.9, 1.2, 11))[0][0]
