"""`llm.plan`: what a job will need on hardware that is not there."""

import os
from collections.abc import Iterable
from typing import Any

from llm import accelerators
from llm.checkpoint.sources import architecture
from llm.data.tokenizer import load_tokenizer
from llm.errors import UserError
from llm.model import cost
from llm.model.config import ModelConfig
from llm.objectives.base import USUAL
from llm.planning.search import Option, rank
from llm.scaling.fitting import fit_scaling
from llm.scaling.law import Law
from llm.training import execution, remedies
from llm.training.config import RunConfig, load_config
from llm.training.job import fitted
from llm.training.rehearsal import rehearse

MAX_DEVICES = 1 << 16
TOKENS_PER_PARAMETER = 20  # Hoffmann et al., 2022
_SHOWN = 8


def plan(
    source: RunConfig | str | os.PathLike[str],
    hardware: str = "h100",
    devices: int = 8,
    overrides: Iterable[str] = (),
    compile: bool = False,
    law: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Memory, cost and meshes for a run file or any MODEL. `law` is a table of runs."""
    device = accelerators.named(hardware)
    if not 1 <= devices <= MAX_DEVICES:
        raise UserError(f"plans are made for 1 to {MAX_DEVICES:,} devices, not {devices}")
    if compile and device != accelerators.ACCELERATORS["h100"]:
        raise UserError(f"only h100 can be compiled for, not {hardware}")
    config = source if isinstance(source, RunConfig) else _config(source, devices, overrides)
    dtype = "float32" if config.dtype == "float32" else "bfloat16"
    base = architecture(config.init_from) if config.init_from else config.model
    model = _fitted(config, base)
    adapter = execution.adapter_for(config.model_copy(update={"dtype": dtype}), base, model)
    work = execution.work_of(config, model, dtype, adapter)
    options = rank(work, device, devices, execution.wishes_of(config))
    best, active = options[0], cost.active_parameter_count(model)
    step_tokens = config.train.batch_size * max(config.train.seq_len, work.row.length)
    step_flops = config.train.batch_size * cost.training_flops(model, work.row, bool(adapter))
    tokens, optimal = config.train.steps * step_tokens, TOKENS_PER_PARAMETER * active
    hours_a_token = devices * best.seconds / step_tokens / 3600

    def described(option: Option) -> dict[str, Any]:
        return {
            **option.strategy._asdict(),
            "mesh": dict(option.strategy.mesh),
            "fits": option.fits,
            "memory_bytes": option.memory.total,
            "memory": option.memory._asdict(),
            "step_seconds": option.seconds,
            "utilisation": step_flops / (option.seconds * devices * device.flops),
            "overrides": " ".join(remedies.overrides(option.strategy)),
        }

    figures: dict[str, Any] = {
        "parameters": cost.parameter_count(model),
        "active_parameters": active,
        "hardware": device.kind,
        "devices": devices,
        "device_memory_bytes": round(device.memory),
        "batch_size": config.train.batch_size,
        "seq_len": config.train.seq_len,
        "tokens": tokens,
        "flops_6nd": 6.0 * active * tokens,
        "flops": step_flops * config.train.steps,
        "accelerator_hours": tokens * hours_a_token,
        "compute_optimal_tokens": optimal,
        "compute_optimal_accelerator_hours": optimal * hours_a_token,
        "kv_cache_bytes_per_token": cost.cache_bytes(model, work.value_bytes),
        "kv_cache_bytes": cost.cache_bytes(model, work.value_bytes) * config.train.seq_len,
        "best": described(best),
        "ranking": [described(option) for option in options[:_SHOWN] if option.fits],
    }
    if law:
        fitted_law = fit_scaling(law, flops=figures["flops_6nd"])
        loss = Law(*map(fitted_law.__getitem__, Law._fields)).loss(active, tokens)
        figures["law"] = {"loss": loss, "best": fitted_law["best"], "doubts": fitted_law["doubts"]}
    if compile:
        result = rehearse(config, model, dtype, best.strategy, adapter)
        figures["compiled"] = {
            "memory_bytes": result.memory,
            "fits": result.memory <= device.memory,
            "collectives": [each._asdict() for each in result.collectives],
            "kernels": result.kernels,
            "seconds": result.seconds,
        }
    return figures


def _config(source: str | os.PathLike[str], devices: int, overrides: Iterable[str]) -> RunConfig:
    """A bare model gets one row for each device, of its own length up to 4,096."""
    name = str(source)
    if os.path.basename(name) == "config.json":
        name = os.path.dirname(name) or "."
    elif os.path.isfile(name) or name.lower().endswith((".yaml", ".yml")):
        return load_config(name, overrides)
    model = architecture(name)
    values = {
        "run_dir": "unused",
        "data": {"train": "unused"},
        "init_from": name,
        "objective": USUAL[model.type][0],
        "train": {"batch_size": devices, "seq_len": min(model.max_length or 4096, 4096)},
    }
    return RunConfig.overridden(values, overrides, name)


def _fitted(config: RunConfig, model: ModelConfig) -> ModelConfig:
    tokenizer = config.tokenizer
    if model.vocab_size or not tokenizer.path:
        return fitted(config, model, model.vocab_size or tokenizer.wanted_size)
    try:
        return fitted(config, model, load_tokenizer(tokenizer.path, tokenizer.eos_token).vocab_size)
    except UserError as error:
        raise UserError(f"{error}. To plan without the tokenizer, set model.vocab_size") from None
