"""Which checkpoint a run goes on from, and whether its config still describes the same run."""

import logging
from pathlib import Path
from typing import Any

from llm.checkpoint.folder import Checkpoint
from llm.checkpoint.series import survey
from llm.checkpoint.tensors import Source
from llm.cluster import hosts
from llm.config import leaves
from llm.errors import UserError
from llm.training.config import RunConfig

log = logging.getLogger(__name__)

# Changing one of these would make the steps so far part of another run.
_FIXED = (
    "model.",
    "tokenizer.vocab_size",
    "init_from",
    "rope.",
    "lora.",
    "objective.",
    "optimizer.",
    "train.batch_size",
    "train.seq_len",
    "seed",
)
_FREE = "objective.kl_limit", "objective.sample_every"


def starting_points(run_dir: Path, from_step: int | None) -> list[Checkpoint]:
    """The checkpoints to try, best first."""
    found, damaged = survey(run_dir)
    hosts.require_same([each.folder.name for each in found], f"checkpoints in {run_dir}")
    if damaged and not found:
        raise UserError(f"{damaged[-1]}. No other checkpoint is left; choose a new run_dir")
    for error in damaged:
        log.warning("%s; falling back to the other checkpoints", error)
    chosen = [each for each in reversed(found) if from_step in (None, each.manifest.step)]
    if from_step is not None and not chosen:
        steps = ", ".join(map(str, sorted({each.manifest.step for each in found}))) or "none"
        raise UserError(f"{run_dir} has no checkpoint of step {from_step}; it has: {steps}")
    return chosen


def record(config: RunConfig, mixture: list[tuple[str, float]]) -> dict[str, Any]:
    """What a checkpoint keeps of its run. `mixture` holds each source's digest and weight."""
    return {"config": config.model_dump(mode="json"), "data": list(map(list, mixture))}


def saved_config(checkpoint: Checkpoint) -> RunConfig:
    if not checkpoint.manifest.run:
        raise refusal(checkpoint, "it holds converted weights, and no training state")
    values = checkpoint.manifest.run["config"]
    optimizer = {"table_factor": 1} | values["optimizer"]  # 0.2.0 had no such key
    return RunConfig.parse(values | {"optimizer": optimizer}, str(checkpoint.folder))


def as_started(config: RunConfig, checkpoint: Checkpoint) -> RunConfig:
    """What the optimizer's section leaves out stays as it was, though the defaults may change."""

    def agrees(given: Any, saved: Any) -> bool:
        if not isinstance(given, dict):
            return given == saved
        return all(key in saved and agrees(given[key], saved[key]) for key in given)

    saved = saved_config(checkpoint).optimizer
    same = agrees(config.optimizer.model_dump(exclude_unset=True), saved.model_dump())
    return config.model_copy(update={"optimizer": saved}) if same else config


def check_config(config: RunConfig, checkpoint: Checkpoint) -> None:
    """Report each change from the checkpoint's config, or refuse it."""
    step = checkpoint.manifest.step
    saved = saved_config(checkpoint)
    config = as_started(config, checkpoint)
    before, after = (dict(leaves(c.model_dump(mode="json"))) for c in (saved, config))
    changes = {
        key: f"{key} was {before.get(key, 'unset')} and is now {after.get(key, 'unset')}"
        for key in before | after
        if before.get(key) != after.get(key)
    }
    if fixed := [text for k, text in changes.items() if k.startswith(_FIXED) and k not in _FREE]:
        raise refusal(checkpoint, "; ".join(fixed))
    if config.train.steps < step:
        raise UserError(
            f"the run is at step {step}, past train.steps ({config.train.steps}); raise that, "
            "or go back with --from-step"
        )
    if _skipped_by(saved, step) != _skipped_by(config, step):
        raise UserError(
            f"{changes['train.skip_batches']}, which changes batches before step {step}; "
            "go back to an earlier checkpoint with --from-step"
        )
    if "train.steps" in changes:
        changes["train.steps"] += "; the learning rate follows the new length's schedule from here"
    for text in changes.values():
        log.warning("changed: %s", text)


def check_data(run: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Files may move, as long as their tokens stay the same."""
    if run["data"] != checkpoint.manifest.run["data"]:
        raise refusal(checkpoint, "the training data, or its weights, are not the same as before")


def refusal(checkpoint: Source, reason: str) -> UserError:
    return UserError(
        f"cannot resume from {checkpoint.folder}: {reason}. Undo the change, or choose a new "
        "run_dir (with init_from to start from these weights)"
    )


def _skipped_by(config: RunConfig, step: int) -> set[int]:
    """The edges of the gaps in the batches up to `step`."""
    edges: set[int] = set()
    for first, last in config.train.skip_batches:
        if first < config.train.batch_of(step):
            edges ^= {first, last + 1}  # the shared edge of adjacent ranges cancels
    return edges
