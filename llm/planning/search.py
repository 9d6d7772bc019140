"""Ranks the ways to run some work on some devices."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, get_args

from llm.accelerators import Accelerator
from llm.errors import UserError
from llm.model.config import ModelConfig, Remat
from llm.planning import memory, speed
from llm.planning.memory import Memory
from llm.planning.work import Portion, Strategy, Work
from llm.sharding import MeshConfig

MARGIN = 1.15
"""An estimate must fit with this much to spare."""


class Wishes(NamedTuple):
    """What the run file has settled. None leaves a choice open."""

    mesh: MeshConfig | None = None
    micro_batch_size: int | None = None
    remat: Remat | None = None
    scan: bool | None = None
    ring: bool = True
    """Whether the attention back end can run over a context axis."""
    most_tokens: int = 32768
    """In a micro-batch of several rows on one device. More would gain nothing."""


class Option(NamedTuple):
    strategy: Strategy
    memory: Memory
    seconds: float
    fits: bool


def rank(work: Work, device: Accelerator, devices: int, wishes: Wishes) -> list[Option]:
    """Those that fit, fastest first, and then the others, leanest first."""
    if wishes.mesh:
        wishes.mesh.require(devices)
    meshes = [wishes.mesh] if wishes.mesh else list(_meshes(work, devices, wishes.ring))
    options = []
    for strategy in (each for mesh in meshes for each in _strategies(work, mesh, wishes)):
        portion = Portion(work, strategy)
        needed = memory.estimate(portion)
        fits = needed.total * MARGIN <= device.memory
        options.append(Option(strategy, needed, speed.step_seconds(portion, device), fits))
    if not options:
        shards = wishes.mesh.row_shards if wishes.mesh else devices
        raise UserError(
            f"train.batch_size ({work.batch_size}) must be a multiple of the number of devices "
            f"that share the rows ({shards}) times train.micro_batch_size "
            f"({wishes.micro_batch_size or 1})"
        )
    return sorted(options, key=lambda o: (not o.fits, o.seconds if o.fits else o.memory.total))


def undivided(model: ModelConfig, mesh: MeshConfig) -> list[str]:
    """The model's sizes that the mesh cannot split, so that devices repeat one another's work."""
    sizes = {"heads": (model.heads, mesh.tensor), "ffn_width": (model.ffn_width, mesh.tensor)}
    if experts := model.experts:
        sizes["experts.count"] = experts.count, mesh.expert
        sizes["experts.width"] = experts.width, mesh.tensor
    return [f"{name} ({size})" for name, (size, parts) in sizes.items() if size % parts]


def divisors(number: int, most: float) -> list[int]:
    """Always holds 1."""
    return [n for n in range(1, max(1, min(number, int(most))) + 1) if number % n == 0]


def _meshes(work: Work, devices: int, ring: bool) -> Iterator[MeshConfig]:
    model, sizes = work.model, divisors(devices, devices)
    length = work.row.source or work.row.length
    for fsdp, tensor, expert, context in itertools.product(
        divisors(devices, model.width),
        divisors(devices, model.heads),
        sizes if model.experts else [1],
        [n for n in sizes if n == 1 or (ring and length % (2 * n) == 0)],
    ):
        data, rest = divmod(devices, fsdp * tensor * expert * context)
        if not rest and model.width % fsdp == 0:
            mesh = MeshConfig(data=data, fsdp=fsdp, tensor=tensor, expert=expert, context=context)
            if not undivided(model, mesh):
                yield mesh


def _strategies(work: Work, mesh: MeshConfig, wishes: Wishes) -> Iterator[Strategy]:
    length = work.row.source or work.row.length
    if mesh.context > 1 and length % (2 * mesh.context):
        raise UserError(
            f"train.seq_len ({length}) must be a multiple of twice mesh.context ({mesh.context})"
        )
    rows, rest = divmod(work.batch_size, mesh.row_shards)
    if rest or rows % (wishes.micro_batch_size or 1):
        return
    most = wishes.most_tokens * mesh.context * mesh.tensor / length
    micros = [wishes.micro_batch_size] if wishes.micro_batch_size else divisors(rows, most)
    for micro, remat in itertools.product(
        micros, [wishes.remat] if wishes.remat else get_args(Remat)
    ):
        # A scan compiles sooner, and holds the compiler to one layer's gathered weights at a time.
        deep = work.model.layers > 16 or remat != "none" or mesh.size > mesh.data * mesh.tensor
        yield Strategy(mesh, micro, remat, deep if wishes.scan is None else wishes.scan)
