"""`llm.sweep`: scalings by lengths by tasks, on one load of the weights."""

import dataclasses
import itertools
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from llm.checkpoint import digests
from llm.cluster import hosts
from llm.errors import UserError
from llm.evaluate import advice
from llm.evaluate.retrieval import Result, headline
from llm.evaluate.suite import Scoring, Suite, Trial, default_lengths
from llm.files import location, read_json_object, write_atomically, write_json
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

    The other settings are keys of a run file's `evaluate`.
    """
    original, folder = original_length or unscaled_length(model.config), location(output)
    lengths = lengths or default_lengths(
        model.config, [original, 2 * original, 4 * original, model.config.max_length]
    )
    suite = Suite.parse({"lengths": lengths, **settings})
    factors = factors or [max(1, max(suite.lengths) / (original or math.inf))]
    variants = _variants(
        model, [ropes] if isinstance(ropes, str) else ropes, factors, original_length
    )
    trials = suite.trials(model.tokenizer, model.config)
    with jax.set_mesh(model.mesh):
        weights = digests.of_arrays(flatten(model.params))
    if problem := hosts.from_first(lambda: _claim(folder, _digest(weights))):
        raise UserError(f"{output} holds {problem}; name a new folder")

    def results_of(trial: Trial, models: Iterable[Model]) -> Iterator[Result]:
        inputs = trial.inputs()
        given = _digest([trial.name, trial.length, inputs, weights, model.tokenizer.fingerprint])
        for each in models:
            state = each.config.model_dump(), each.transformer.execution.model_dump()
            yield _cell(folder / _CELLS / f"{_digest([given, state])}.json", trial, each, inputs)

    results, at_ease = [], None
    for trial in trials:
        for label, result in zip(variants, results_of(trial, variants.values()), strict=True):
            results.append({"scaling": label} | result)
            log.info(
                "%d/%d  %s, %s", len(results), len(trials) * len(variants), label, headline(result)
            )
    if isinstance(first := trials[0], Scoring):
        known = dataclasses.replace(first, length=min(first.length, original or first.length))
        (at_ease,) = results_of(known, [model])
    configs = {label: variant.config for label, variant in variants.items()}
    figures = {
        "model": name,
        **model.in_force,
        "original_length": original,
        "suite": suite.model_dump(mode="json"),
        **advice.judge(configs, results, at_ease, folder),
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


def _claim(folder: Path, weights: str) -> str | None:
    """What is in the way, if anything."""
    mark = folder / _CELLS / "weights"
    if folder.is_file() or (folder.exists() and any(folder.iterdir()) and not mark.parent.exists()):
        return "other files"
    if mark.exists() and mark.read_text() != weights:
        return "the sweep of other weights, or of these in another type"
    write_atomically(mark, weights.encode())
    return None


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
