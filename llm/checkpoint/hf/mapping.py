"""Applies a family's rows: each of their tensors is a reshaped, transposed stack of ours."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from llm.checkpoint.hf.family import Family
from llm.checkpoint.tensors import Tensor, module_of
from llm.model.config import ModelConfig
from llm.model.transformer import layout_of
from llm.model.weights import Weight, flatten

_SUFFIXES = [("", ""), (".weight", ".kernel"), (".weight", ".scale"), (".bias", ".bias")]


class Link(NamedTuple):
    """One of their tensors."""

    name: str
    parts: tuple[str, ...]
    """Our parameters in it."""
    expert: int | None
    """Set if it holds only this index of their first dimension."""
    sizes: dict[str, int]
    """Of our dimensions, in our order, behind `*`."""
    groups: list[str]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[d] for d in group) for group in self.groups)

    @property
    def order(self) -> str:
        letters = "".join(self.groups)
        return letters if "*" in letters else "*" + letters

    def to_ours(self, values: np.ndarray) -> np.ndarray:
        """A view with one entry for each part."""
        values = values.reshape([self.sizes[d] for d in self.order])
        return values.transpose([self.order.index(d) for d in self.sizes])

    def to_theirs(self, tensors: Mapping[str, Tensor], index: tuple) -> np.ndarray:
        expert = () if self.expert is None else (self.expert,)
        parts = [tensors[part].read(expert) for part in self.parts]
        values = np.stack(parts) if len(parts) > 1 else parts[0][None]
        values = values.transpose([list(self.sizes).index(d) for d in self.order])
        return values.reshape(self.shape)[index]


def links(family: Family, model: ModelConfig) -> Iterator[Link]:
    weights = flatten(layout_of(model))
    for row, (their_end, our_end) in itertools.product(family.rows, _SUFFIXES):
        ours = (row.ours,) if isinstance(row.ours, str) else row.ours
        for layer in range(max(model.layers, model.encoder_layers) if "{}" in ours[0] else 1):
            parts = tuple(name.format(layer) + our_end for name in ours)
            if (weight := weights.get(parts[0])) and row.only_if(model):
                sizes = {"*": len(parts), **dict(zip(weight.dimensions, weight.shape, strict=True))}
                experts = range(sizes.pop("E")) if "{e}" in row.theirs else [None]
                # A bias has its matrix's arrangement, less the inputs.
                arrangement = (row.arrangement or _usual_arrangement(weight)).split()
                groups = ["".join(d for d in group if d in sizes) for group in arrangement]
                for expert in experts:
                    name = row.theirs.format(layer, e=expert) + their_end
                    yield Link(name, parts, expert, sizes, [group for group in groups if group])


def imported(links: list[Link], theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    holders: dict[str, list[Link]] = {}
    for link in links:
        for part in link.parts:
            holders.setdefault(part, []).append(link)

    def read(name: str, index: tuple) -> np.ndarray:
        def view(link: Link) -> np.ndarray:
            return link.to_ours(theirs[link.name].read(()))[link.parts.index(name)]

        if holders[name][0].expert is None:
            return view(holders[name][0])[index]
        chosen = np.arange(len(holders[name]))[index[:1]]
        parts = [view(holders[name][e])[index[1:]] for e in chosen.flat]
        return np.stack(parts) if chosen.ndim else parts[0]

    def tensor(name: str, first: Link) -> Tensor:
        experts = () if first.expert is None else (len(holders[name]),)
        shape = (*experts, *list(first.sizes.values())[1:])
        return Tensor(shape, theirs[first.name].dtype, functools.partial(read, name))

    return {name: tensor(name, holders[name][0]) for name in sorted(holders)}


def exported(links: list[Link], ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Layer by layer, which is how sources are quickest to read."""
    return {
        link.name: Tensor(
            link.shape, ours[link.parts[0]].dtype, functools.partial(link.to_theirs, ours)
        )
        for link in sorted(links, key=lambda link: module_of(link.parts[0]))
    }


def _usual_arrangement(weight: Weight) -> str:
    if weight.kind == "table":
        return " ".join(weight.dimensions)
    return "".join(d for d in weight.dimensions if d not in weight.inputs) + " " + weight.inputs
