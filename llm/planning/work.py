"""What is to be trained, one way to run it, and what that leaves on each device."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from llm.model.config import ModelConfig, Remat
from llm.model.lora import Adapter
from llm.model.transformer import layout_of
from llm.model.weights import Weight, flatten
from llm.sharding import ACTIVATION_RULES, MeshConfig, Rules, resolve
from llm.tokens import RowShape


class Work(NamedTuple):
    model: ModelConfig
    batch_size: int
    row: RowShape
    value_bytes: int = 2
    """Of an activation."""
    muon: bool = False
    adapter: Adapter | None = None
    copies: int = 0
    """Of the trained weights, rounded, that the objective keeps."""


class Strategy(NamedTuple):
    mesh: MeshConfig
    micro_batch_size: int
    remat: Remat
    scan: bool

    def __str__(self) -> str:
        return (
            f"mesh {self.mesh}, micro-batch {self.micro_batch_size}, "
            f"{'scanned' if self.scan else 'unrolled'}, remat {self.remat}"
        )


@dataclasses.dataclass(frozen=True)
class Portion:
    """One device's part of the work."""

    work: Work
    strategy: Strategy

    @property
    def micro_batches(self) -> int:
        return (
            self.work.batch_size // self.strategy.mesh.row_shards // self.strategy.micro_batch_size
        )

    @property
    def layers(self) -> int:
        return self.work.model.layers + self.work.model.encoder_layers

    @functools.cached_property
    def tokens(self) -> float:
        """That pass through a layer at one time, on average over the stacks."""
        model, row = self.work.model, self.work.row
        own, source = (self.part("T", length) for length in (row.length, row.source))
        rows = self.strategy.micro_batch_size
        return rows * (model.layers * own + model.encoder_layers * source) / self.layers

    def part(self, letter: str, length: int) -> int:
        """Of one dimension of an activation."""
        return _part(letter, (length,), ACTIVATION_RULES, self.strategy.mesh)

    def values(self, rules: Rules, wanted: Callable[[Weight, bool], float] = lambda *_: 1) -> float:
        """The parameters that `rules` leave here, each times `wanted(weight, is in a layer)`."""
        found = _weights(self.work.model, self.strategy.mesh, tuple(rules.items()))
        return sum(values * wanted(weight, layered) for weight, layered, values in found)


@functools.lru_cache(maxsize=16)
def _weights(model: ModelConfig, mesh: MeshConfig, rules: tuple) -> list[tuple[Weight, bool, int]]:
    return [
        (weight, layered, count * _part(weight.dimensions, weight.shape, dict(rules), mesh))
        for (weight, layered), count in _kinds(model).items()
    ]


@functools.cache
def _kinds(model: ModelConfig) -> dict[tuple[Weight, bool], int]:
    weights = flatten(layout_of(model))
    return collections.Counter((weight, ".layer_" in name) for name, weight in weights.items())


def _part(dimensions: str, shape: tuple[int, ...], rules: Rules, mesh: MeshConfig) -> int:
    sizes = vars(mesh)
    axes = resolve(dimensions, shape, rules, sizes)
    return math.prod(shape) // math.prod(sizes[axis] for each in axes for axis in each)
