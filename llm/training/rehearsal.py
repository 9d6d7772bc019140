"""Compiles the training step for H100s that are not there."""

import collections
import importlib.resources
import re
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from llm.accelerators import ACCELERATORS
from llm.cluster.membership import has_cuda
from llm.errors import UserError
from llm.model.config import ModelConfig
from llm.model.lora import Adapter
from llm.planning.work import Strategy
from llm.sharding import build_mesh, spec
from llm.training.config import RunConfig
from llm.training.execution import trainer_for, work_of

_COLLECTIVE = re.compile(
    r"= (?P<shape>.*?) (?P<kind>all-gather|all-reduce|all-to-all|reduce-scatter|collective-\w+?)"
    r"(?:-start)?\(.*?(?:replica_groups|source_target_pairs)=(?P<groups>.*?), [a-z_]+="
)


class Collective(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    count: int  # type: ignore[assignment]
    """In the program's text, where a loop's body stands once."""
    largest: int
    """The values in the largest array that one of them takes or gives."""


class Rehearsal(NamedTuple):
    memory: int
    """Bytes on each device."""
    collectives: list[Collective]
    kernels: int
    """Calls of our own, in the program's text."""
    seconds: float


def rehearse(
    config: RunConfig,
    model: ModelConfig,
    dtype: str,
    strategy: Strategy,
    adapter: Adapter | None = None,
) -> Rehearsal:
    work = work_of(config, model, dtype, adapter)
    trainer = trainer_for(config, work, dtype, strategy)
    mesh = build_mesh(strategy.mesh, h100s(strategy.mesh.size))
    started = time.perf_counter()

    def blank(length: int, dtype: str) -> jax.ShapeDtypeStruct:
        shape = config.train.batch_size, length
        return jax.ShapeDtypeStruct(shape, dtype, sharding=spec("BT", shape))

    with jax.set_mesh(mesh):
        batch = work.row.batch(blank, work.model.dropout > 0 and config.objective.takes_dropout)
        step: Any = trainer.compile(trainer.abstract_state(), batch)
    step = step.compiled
    sizes = step.memory_analysis()
    return Rehearsal(
        sizes.argument_size_in_bytes + sizes.temp_size_in_bytes,
        collectives(step.as_text(), mesh),
        step.as_text().count('custom_call_target="mosaic_gpu'),
        time.perf_counter() - started,
    )


def h100s(count: int) -> list[Any]:
    node = ACCELERATORS["h100"].island
    if count > node and count % node:
        raise UserError(f"H100s come in nodes of {node}, so there cannot be {count}")
    if not has_cuda():
        raise UserError('compiling for H100s needs CUDA\'s compiler: pip install ".[compile]"')
    target = (importlib.resources.files("llm.training") / "h100.textproto").read_text()
    shape = f"1x{-(-count // node)}x{min(count, node)}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=target, topology=shape
    ).devices


def collectives(program: str, mesh: Mesh) -> list[Collective]:
    found = collections.defaultdict(list)
    for match in _COLLECTIVE.finditer(program):
        shapes = re.findall(r"\w\[([\d,]*)]", match["shape"])
        size = max(np.prod([int(n) for n in shape.split(",") if n]) for shape in shapes)
        places = np.unravel_index(_groups(match["groups"]), mesh.axis_sizes)
        axes = tuple(a for a, p in zip(mesh.axis_names, places, strict=True) if np.ptp(p, 1).any())
        found[match["kind"], axes].append(int(size))
    return [Collective(*key, len(sizes), max(sizes)) for key, sizes in sorted(found.items())]


def _groups(text: str) -> np.ndarray:
    """[groups, members], from any of XLA's three spellings."""

    def numbers(text: str) -> list[int]:
        return [int(n) for n in re.findall(r"\d+", text)]

    def iota(text: str) -> np.ndarray:
        shape, _, order = text.partition("T")
        devices = np.arange(np.prod(numbers(shape))).reshape(numbers(shape))
        return devices.transpose(numbers(order)) if order else devices

    if text.startswith("{"):
        return np.array([numbers(group) for group in re.findall(r"\{([\d,]+)}", text)])
    if not text.startswith("mesh"):
        shape, _, order = text.partition("<=")
        return iota(order).reshape(numbers(shape))
    grid, _, chosen = text.rpartition(" {")
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", grid)}
    order = grid.partition("device_ids=")[2] or str(np.prod(list(sizes.values())))
    devices = iota(order).reshape(list(sizes.values()))
    inside = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", chosen)]
    devices = np.moveaxis(devices, inside, range(len(inside)))
    return devices.reshape(np.prod(devices.shape[: len(inside)]), -1).T
