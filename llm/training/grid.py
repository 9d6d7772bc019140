"""`llm.sweep_scaling`: runs of several sizes and lengths, for a scaling law.

Until its rate decays, a short run is the start of a longer one, which so goes on from there.
"""

import csv
import io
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
from llm.data.formats import field_name, whole_records
from llm.errors import UserError
from llm.files import local_path, new_folder, write_atomically
from llm.model.cost import active_parameter_count
from llm.scaling.fitting import number
from llm.training.config import RunConfig, load_config
from llm.training.loop import train
from llm.training.optimizer import WarmupStableDecay
from llm.training.resume import saved_config

log = logging.getLogger(__name__)

TABLE = "runs.csv"
_COLUMNS = "parameters", "tokens", "loss", "shape"


def sweep_scaling(
    run_file: str | os.PathLike[str],
    shapes: Sequence[str],
    tokens: Sequence[float],
    overrides: Iterable[str] = (),
) -> dict[str, Any]:
    """Trains each shape, `WIDTHxLAYERS`, on each token count, in the run file's `run_dir`."""
    base = load_config(run_file, overrides := list(overrides))
    if base.init_from or not base.data.valid or base.optimizer.schedule.type != "wsd":
        raise UserError("a scaling sweep needs data.valid, the wsd schedule, and no init_from")
    if not (shapes and tokens and all(1 <= count < 1e18 for count in tokens)):
        raise UserError("a scaling sweep needs shapes, and token counts from 1 to 1e18")
    each_step, root = base.train.batch_size * base.train.seq_len, local_path(base.run_dir)
    lengths = sorted({max(1, round(count / each_step)) for count in tokens})
    earlier, schedule = _earlier(root, run_file, overrides), _schedule(base)
    schedule = _schedule(earlier) if earlier and schedule.warmup_steps is None else schedule
    warmup = f"optimizer.schedule.warmup_steps={schedule.warmup(lengths[0])}"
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
            result = train(config, always_raise=True)
            size = active_parameter_count(Checkpoint(result.checkpoint).model)
            values = size, config.train.steps * each_step, result.metrics["valid_loss"], shape
            rows.append(dict(zip(_COLUMNS, values, strict=True)))
            hosts.from_first(lambda: _enter(root / TABLE, rows[-1]))
    return {"table": str(root / TABLE), "runs": rows}


def _schedule(config: RunConfig) -> WarmupStableDecay:
    assert isinstance(config.optimizer.schedule, WarmupStableDecay)
    return config.optimizer.schedule


def _earlier(root: Path, run_file: Any, overrides: list[str]) -> RunConfig | None:
    """A run that the sweep has already. New ones must be comparable with it."""
    found = (each for run in sorted(root.glob("*x*-*/")) for each in survey(run)[0])
    if not (checkpoint := next(found, None)):
        return None
    saved = saved_config(checkpoint)
    base = load_config(run_file, [*overrides, f"model.width={saved.model.width}"])

    def shared(config: RunConfig) -> list[Any]:
        optimizer = config.optimizer.model_dump(exclude={"schedule": {"warmup_steps"}})
        rows = config.train.batch_size, config.train.seq_len
        return [config.data, config.tokenizer, config.validation.batches, optimizer, rows]

    if shared(saved) != shared(base):
        raise UserError(
            f"the runs in {root} have other data, validation, optimizer or batches, so their "
            "losses would not be comparable; choose a new run_dir"
        )
    return saved


def _enter(table: Path, row: dict[str, Any]) -> None:
    """Beside the rows of earlier sweeps, and any columns that the user has added."""
    rows = {}
    for place, known in whole_records(table) if table.exists() else ():
        names = {field_name(list(known), column, place): column for column in _COLUMNS}
        each = {names.get(name, name): value for name, value in known.items()}
        rows[each["shape"], number(place, "tokens", each["tokens"])] = each
    rows.setdefault((row["shape"], row["tokens"]), {}).update(row)
    writer = csv.DictWriter(text := io.StringIO(), next(iter(rows.values())), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows.values())
    write_atomically(table, text.getvalue().encode())


def _config(run_file: Any, overrides: list[str], root: Path, shape: str, steps: int) -> RunConfig:
    if not (found := re.fullmatch(r"(\d+)x(\d+)", shape)):
        raise UserError(f"a shape is a width and a number of layers, as in 256x4, not {shape!r}")
    changes = f"model.width={found[1]}", f"model.layers={found[2]}", f"train.steps={steps}"
    config = load_config(run_file, [*overrides, *changes])
    if (stable := (schedule := _schedule(config)).last_stable(steps)) == steps or schedule.warmup(
        steps
    ) > steps / 2:
        raise UserError(
            f"a run of {steps} steps is too short to warm up and decay; give it more tokens"
        )
    checkpoint = config.checkpoint.replace(at=[stable])
    return config.replace(run_dir=str(root / f"{shape}-{steps}"), checkpoint=checkpoint)


def _branch(shorter: RunConfig, longer: RunConfig) -> None:
    if not any(survey(run_dir := local_path(longer.run_dir))):
        (step,) = shorter.checkpoint.at
        with new_folder(folder_of(run_dir, step)) as folder:
            shutil.copytree(
                folder_of(local_path(shorter.run_dir), step), folder, dirs_exist_ok=True
            )
