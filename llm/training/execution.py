"""Chooses how to run a job wherever the run file leaves it open, and refuses what cannot run."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from llm import hardware
from llm.accelerators import Accelerator
from llm.errors import UserError
from llm.model.config import Execution, ModelConfig
from llm.model.cost import parameter_count
from llm.model.transformer import Transformer
from llm.planning.search import Option, Wishes, divisors, rank, undivided
from llm.planning.work import Strategy, Work
from llm.sharding import MeshConfig, build_mesh
from llm.training.config import RunConfig
from llm.training.step import Trainer

log = logging.getLogger(__name__)

_CPU_TOKENS = 512  # a CPU is fastest when a micro-batch's activations stay in its cache


class Plan(NamedTuple):
    mesh: Mesh
    trainer: Trainer
    strategy: Strategy

    def __str__(self) -> str:
        kind = self.mesh.devices.flat[0].device_kind
        return f"{kind}, {self.trainer.model.execution.dtype}, {self.strategy}"


def work_of(config: RunConfig, model: ModelConfig, dtype: str) -> Work:
    row = config.objective.row_shape(config.train.seq_len)
    size = 4 if dtype == "float32" else 2
    return Work(model, config.train.batch_size, row, size, config.optimizer.type == "muon")


def wishes_of(config: RunConfig) -> Wishes:
    return Wishes(
        config.mesh,
        config.train.micro_batch_size,
        None if config.remat == "auto" else config.remat,
        None if config.scan == "auto" else config.scan,
        ring=config.attention in ("auto", "blockwise"),
    )


def assemble(
    config: RunConfig, model: ModelConfig, dtype: Any, strategy: Strategy, devices: Sequence[Any]
) -> Plan:
    execution = Execution(
        dtype=dtype, attention=config.attention, scan=strategy.scan, remat=strategy.remat
    )
    transformer, micro = Transformer(model, execution), strategy.micro_batch_size
    trainer = Trainer(transformer, config.objective, config.optimizer, micro)
    return Plan(build_mesh(strategy.mesh, devices), trainer, strategy)


def plan(config: RunConfig, model: ModelConfig) -> Plan:
    dtype = config.dtype
    if dtype == "auto":
        dtype = "bfloat16" if hardware.has_bfloat16() else "float32"
    device = hardware.accelerator()
    best = _options(work_of(config, model, dtype), device, wishes_of(config))[0]
    lanes = hardware.cpu_lanes()[: best.strategy.mesh.size]
    if (least := best.memory.state * 4 / 3 * max(len(lanes), 1)) > device.memory:
        raise UserError(
            f"model: training {parameter_count(model):,} parameters takes over "
            f"{least / 2**30:,.0f} GiB on each device, which has {device.memory / 2**30:.0f}; "
            "shrink the model or add devices"
        )
    return assemble(config, model, dtype, best.strategy, lanes or hardware.devices())


def announce(plan: Plan) -> None:
    log.info("running on %s", plan)
    if sizes := undivided(plan.trainer.model.config, plan.strategy.mesh):
        log.warning("the mesh does not divide %s, so some work is repeated", " or ".join(sizes))


@contextlib.contextmanager
def advice_on_memory(config: RunConfig, plan: Plan) -> Iterator[None]:
    """Turns running out of memory into the settings that need less."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        model, device = plan.trainer.model, hardware.accelerator()
        work = work_of(config, model.config, model.execution.dtype)
        options = _options(work, device, Wishes(ring=wishes_of(config).ring))
        if hardware.cpu_lanes():  # the user cannot ask for a number of them
            options = [o for o in options if o.strategy.mesh == plan.strategy.mesh]
        leanest = min(options, key=lambda option: option.memory.total)
        used = _options(
            work,
            device,
            Wishes(None if hardware.cpu_lanes() else plan.strategy.mesh, *plan.strategy[1:]),
        )
        needed = next(o for o in used if o.strategy == plan.strategy).memory.total
        leaner = [option for option in options if option.memory.total < 0.8 * needed]
        remedy = "Shorten train.seq_len, shrink the model, add devices, or end what else uses them"
        if leanest.memory.total < needed:
            best = (leaner or [leanest])[0]
            settings = overrides(best.strategy)[bool(hardware.cpu_lanes()) :]
            remedy = f"Try {' '.join(settings)}, which needs {best.memory.total / 2**30:.1f} GiB"
        raise UserError(
            f"out of memory with {plan.strategy}, estimated at {needed / 2**30:.1f} GiB a device "
            f"({str(error).partition('\n')[0]:.200}). {remedy}"
        ) from None


def overrides(strategy: Strategy) -> list[str]:
    """What asks for this strategy on a command line. The mesh comes first."""
    sizes = ", ".join(f"{axis}: {size}" for axis, size in strategy.mesh if size > 1)
    return [
        f"'mesh={{{sizes}}}'",
        f"train.micro_batch_size={strategy.micro_batch_size}",
        f"remat={strategy.remat}",
        f"scan={str(strategy.scan).lower()}",
    ]


def _options(work: Work, device: Accelerator, wishes: Wishes) -> list[Option]:
    if hardware.on_cpu():
        wishes = wishes._replace(most_tokens=_CPU_TOKENS, scan=bool(wishes.scan))
    options = rank(work, device, len(hardware.devices()), wishes)
    # One CPU's lanes are data replicas that share its memory.
    for lanes in divisors(
        work.batch_size // (wishes.micro_batch_size or 1), len(hardware.cpu_lanes())
    )[1:]:
        share = device._replace(memory=device.memory / lanes)
        more = rank(work, share, lanes, wishes._replace(mesh=MeshConfig(data=lanes)))
        options = more + options if more[0].fits else options + more
    return options
