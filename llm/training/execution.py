"""Chooses how to run a job wherever the run file leaves it open, and refuses what cannot run."""

import dataclasses
import logging
from typing import Any, NamedTuple

from jax.sharding import Mesh

from llm import hardware
from llm.accelerators import Accelerator
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.model.config import Execution, ModelConfig
from llm.model.cost import parameter_count
from llm.model.lora import Adapter
from llm.model.quantization import Kind
from llm.model.transformer import Transformer, new_parts
from llm.objectives.policy import Policy
from llm.objectives.preference import Dpo
from llm.ops.attention import WHOLE_ROWS_ONLY
from llm.planning.search import Option, Wishes, divisors, rank, undivided
from llm.planning.work import Strategy, Work
from llm.sharding import MeshConfig, build_mesh
from llm.training.config import RunConfig
from llm.training.step import Trainer

log = logging.getLogger(__name__)

_CPU_TOKENS = 512  # a CPU is fastest when a micro-batch's activations stay in its cache
_CPU_EXPERT_ROWS = 256  # but an expert needs so many to repay reading its weights
_CPU_MEMORY_SHARE = 0.6  # XLA:CPU keeps activations in float32, and takes up to 1.6 estimates


class Plan(NamedTuple):
    mesh: Mesh
    trainer: Trainer
    strategy: Strategy
    device: Accelerator

    def __str__(self) -> str:
        kind = self.mesh.devices.flat[0].device_kind
        return f"{kind}, {self.trainer.model.execution.dtype}, {self.strategy}"


def work_of(
    config: RunConfig, model: ModelConfig, dtype: str, adapter: Adapter | None = None
) -> Work:
    objective, size = config.objective, 4 if dtype == "float32" else 2
    row, muon = objective.row_shape(config.train.seq_len), config.optimizer.type == "muon"
    # The reference, and in RL the rounded weights that sample.
    copies = 2 if isinstance(objective, Policy) else int(isinstance(objective, Dpo))
    return Work(model, config.train.batch_size, row, size, muon, adapter, copies)


def adapter_for(
    config: RunConfig, base: ModelConfig, model: ModelConfig, quantized: Kind | None = None
) -> Adapter | None:
    """`base` is the model of `init_from`, whose weights may be `quantized` already."""
    if not (lora := config.lora):
        return None
    if quantized and lora.quantize not in (None, quantized):
        raise UserError(f"{config.init_from} is quantized to {quantized}; leave out lora.quantize")
    settings = dict(lora) | {"quantize": quantized or lora.quantize}
    more = {"base": config.init_from, "dtype": _dtype(config), "heads": new_parts(base, model)}
    return Adapter.parse(settings | more)


def wishes_of(config: RunConfig) -> Wishes:
    return Wishes(
        config.mesh,
        config.train.micro_batch_size,
        None if config.remat == "auto" else config.remat,
        None if config.scan == "auto" else config.scan,
        ring=config.attention not in WHOLE_ROWS_ONLY,
        # Rollouts fill only some rows, and the last micro-batch is computed whole.
        most_tokens=8192 if config.objective.ragged else Wishes().most_tokens,
    )


def trainer_for(config: RunConfig, work: Work, dtype: Any, strategy: Strategy) -> Trainer:
    execution = Execution(
        dtype=dtype, attention=config.attention, scan=strategy.scan, remat=strategy.remat
    )
    transformer, micro = Transformer(work.model, execution), strategy.micro_batch_size
    return Trainer(transformer, config.objective, config.optimizer, micro, work.adapter)


def plan(
    config: RunConfig,
    model: ModelConfig,
    adapter: Adapter | None = None,
    tokenizer: Tokenizer | None = None,
) -> Plan:
    dtype, device = _dtype(config), hardware.accelerator()
    work = work_of(config, model, dtype, adapter)
    best = _best(work, device, suited(wishes_of(config), model))
    lanes = hardware.cpu_lanes()[: best.strategy.mesh.size]
    if (least := best.memory.state * 4 / 3) > device.memory:
        raise UserError(
            f"model: training {parameter_count(model):,} parameters takes over "
            f"{least / 2**30:,.0f} GiB on each device, which has {device.memory / 2**30:.0f}; "
            "shrink the model or add devices"
        )
    mesh = build_mesh(best.strategy.mesh, lanes or hardware.devices())
    trainer = trainer_for(config, work, dtype, best.strategy)
    if tokenizer:
        trainer = dataclasses.replace(trainer, objective=config.objective.knowing(tokenizer, model))
    return Plan(mesh, trainer, best.strategy, device)


def _dtype(config: RunConfig) -> str:
    if config.dtype != "auto":
        return config.dtype
    return "bfloat16" if hardware.has_bfloat16() else "float32"


def announce(plan: Plan) -> None:
    log.info("running on %s", plan)
    if sizes := undivided(plan.trainer.model.config, plan.strategy.mesh):
        log.warning("the mesh does not divide %s, so some work is repeated", " or ".join(sizes))


def suited(wishes: Wishes, model: ModelConfig) -> Wishes:
    if not hardware.on_cpu():
        return wishes
    experts = model.experts
    for_experts = _CPU_EXPERT_ROWS * experts.count // experts.active if experts else 0
    return wishes._replace(most_tokens=max(_CPU_TOKENS, for_experts), scan=bool(wishes.scan))


def _best(work: Work, device: Accelerator, wishes: Wishes) -> Option:
    """One CPU's lanes are data replicas that share its memory. As many are used as fit."""
    if hardware.on_cpu():
        device = device._replace(memory=_CPU_MEMORY_SHARE * device.memory)
    best = rank(work, device, len(hardware.devices()), wishes)[0]
    micro_batches = work.batch_size // (wishes.micro_batch_size or 1)
    for lanes in divisors(micro_batches, len(hardware.cpu_lanes()))[1:]:
        share = device._replace(memory=device.memory / lanes)
        option = rank(work, share, lanes, wishes._replace(mesh=MeshConfig(data=lanes)))[0]
        best = option if option.fits else best
    return best
