"""`llm.sweep_scaling`: runs of several sizes and lengths, for a scaling law.

Until its rate decays, a short run is the start of a longer one, which so goes on from there.
"""

import logging
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from llm.checkpoint.folder import Checkpoint
from llm.checkpoint.series import folder_of, survey
from llm.cluster import hosts
from llm.errors import UserError
from llm.files import local_path, new_folder, write_atomically
from llm.model.cost import active_parameter_count
from llm.training.config import RunConfig, load_config
from llm.training.loop import train
from llm.training.optimizer import WarmupStableDecay

log = logging.getLogger(__name__)

TABLE = "runs.csv"


def sweep_scaling(
    run_file: str | os.PathLike[str],
    shapes: Sequence[str],
    tokens: Sequence[float],
    overrides: Iterable[str] = (),
) -> dict[str, Any]:
    """A shape is `WIDTHxLAYERS`. Each run gets a folder in the run file's `run_dir`."""
    base = load_config(run_file, overrides := list(overrides))
    if base.init_from or not base.data.valid or base.optimizer.schedule.type != "wsd":
        raise UserError("a scaling sweep needs data.valid, the wsd schedule, and no init_from")
    if not (shapes and tokens and all(1 <= count < 1e18 for count in tokens)):
        raise UserError("a scaling sweep needs shapes, and token counts from 1 to 1e18")
    each_step, root = base.train.batch_size * base.train.seq_len, local_path(base.run_dir)
    lengths = sorted({max(1, round(count / each_step)) for count in tokens})
    warmup = f"optimizer.schedule.warmup_steps={base.optimizer.schedule.warmup(lengths[0])}"
    grid = {
        shape: [_config(run_file, [*overrides, warmup], root, shape, steps) for steps in lengths]
        for shape in shapes
    }
    rows = []
    for shape, configs in grid.items():
        for shorter, config in zip([None, *configs], configs, strict=False):
            log.info("%s, %s tokens", shape, f"{config.train.steps * each_step:,}")
            if shorter:
                hosts.from_first(lambda: _branch(shorter, config))  # noqa: B023
            result = train(config)
            size = active_parameter_count(Checkpoint(result.checkpoint).model)
            row = {"parameters": size, "tokens": config.train.steps * each_step}
            rows.append(row | {"loss": result.metrics["valid_loss"], "shape": shape})
            if hosts.is_first():
                lines = [rows[0], *(each.values() for each in rows)]
                text = "".join(",".join(map(str, line)) + "\n" for line in lines)
                write_atomically(root / TABLE, text.encode())
    return {"table": str(root / TABLE), "runs": rows}


def _config(run_file: Any, overrides: list[str], root: Path, shape: str, steps: int) -> RunConfig:
    if not (found := re.fullmatch(r"(\d+)x(\d+)", shape)):
        raise UserError(f"a shape is a width and a number of layers, as in 256x4, not {shape!r}")
    changes = f"model.width={found[1]}", f"model.layers={found[2]}", f"train.steps={steps}"
    config = load_config(run_file, [*overrides, *changes])
    schedule = config.optimizer.schedule
    assert isinstance(schedule, WarmupStableDecay)
    checkpoint = config.checkpoint.replace(at=[min(steps, schedule.last_stable(steps))])
    return config.replace(run_dir=str(root / f"{shape}-{steps}"), checkpoint=checkpoint)


def _branch(shorter: RunConfig, longer: RunConfig) -> None:
    if not any(survey(run_dir := local_path(longer.run_dir))):
        (step,) = shorter.checkpoint.at
        with new_folder(folder_of(run_dir, step)) as folder:
            shutil.copytree(
                folder_of(local_path(shorter.run_dir), step), folder, dirs_exist_ok=True
            )
