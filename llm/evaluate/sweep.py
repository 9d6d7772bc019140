"""`llm.sweep`: scalings by lengths by tasks, on one load of the weights."""

import itertools
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from llm.checkpoint import digests
from llm.cluster import hosts
from llm.errors import UserError
from llm.evaluate import advice
from llm.evaluate.retrieval import Result, headline
from llm.evaluate.suite import Suite, Trial
from llm.files import location, make_folder, read_json_object, write_json
from llm.inference.model import Model
from llm.model.rescaling import Wish, is_kind, unscaled_length
from llm.model.weights import flatten
from llm.ops.rope import Rope

log = logging.getLogger(__name__)

USUAL = ("none", "linear", "ntk", "dynamic", "yarn")
_CELLS = "cells"


def sweep(
    model: Model,
    output: str | os.PathLike[str],
    *,
    ropes: Sequence[Wish] = (),
    factors: Sequence[float] = (),
    lengths: Sequence[int] = (),
    original_length: int | None = None,
    name: str = "",
    **settings: Any,
) -> Result:
    """Writes a report to the folder `output`, and skips what an earlier sweep finished there.

    `Suite` lists the other settings.
    """
    original = original_length or unscaled_length(model.config)
    suite = Suite.parse({"lengths": lengths or [original * n for n in (1, 2, 4)], **settings})
    factors = factors or [max(1, max(suite.lengths) / original)]
    variants = _variants(
        model, [ropes] if isinstance(ropes, str) else ropes, factors, original_length
    )
    trials, folder = suite.trials(model.tokenizer, model.config), location(output)
    if hosts.from_first(lambda: _is_anothers(folder)):
        raise UserError(f"{output} holds other files; name a new folder, or that of a sweep")
    make_folder(folder / _CELLS)
    with jax.set_mesh(model.mesh):
        weights = digests.of_arrays(flatten(model.params))
    results = []
    for trial in trials:
        inputs = trial.inputs()
        given = _digest([trial.name, trial.length, inputs, weights, model.tokenizer.fingerprint])
        for label, variant in variants.items():
            state = variant.config.model_dump(), variant.transformer.execution.model_dump()
            result = _cell(
                folder / _CELLS / f"{_digest([given, state])}.json", trial, variant, inputs
            )
            results.append({"scaling": label} | result)
            log.info(
                "%d/%d  %s, %s", len(results), len(trials) * len(variants), label, headline(result)
            )
    figures = {
        "model": name,
        **model.in_force,
        "original_length": original,
        "suite": suite.model_dump(mode="json"),
        **advice.judge(
            {label: variant.config for label, variant in variants.items()},
            results,
            original,
            folder / "rope.json",
        ),
        "results": results,
    }
    if hosts.is_first():
        from llm.evaluate import report  # Matplotlib is slow to import

        report.write(folder, figures)
    return figures


def _variants(
    model: Model, ropes: Sequence[Wish], factors: Sequence[float], original: int | None
) -> dict[str, Model]:
    """By their labels. Settings that state their own factor are taken once."""
    position, found = model.config.position, []
    if not ropes and not (isinstance(position, Rope) and position.scaling is None):
        found.append(model)
    for rope in ropes or (USUAL if isinstance(position, Rope) else ()):
        found += [model.rescaled(rope, f, original) for f in (factors if is_kind(rope) else [None])]
    labelled: dict[str, Model] = {}
    for variant in {each.config: each for each in found}.values():
        label = advice.label(variant.config)
        names = itertools.chain([label], (f"{label} ({n})" for n in itertools.count(2)))
        labelled[next(name for name in names if name not in labelled)] = variant
    return labelled


def _is_anothers(folder: Path) -> bool:
    if folder.is_file():
        return True
    return folder.exists() and any(folder.iterdir()) and not (folder / _CELLS).exists()


def _cell(path: Path, trial: Trial, model: Model, inputs: Any) -> Result:
    """Named by all that it depends on, so a stale one is never taken."""
    if result := hosts.from_first(lambda: path.exists() and read_json_object(path)):
        return result
    result = hosts.gather(trial.run(model, inputs))[0]
    if hosts.is_first():
        write_json(path, result)
    return result


def _digest(value: Any) -> str:
    return digests.of_bytes(json.dumps(value, default=lambda array: array.tolist()).encode())[:32]
