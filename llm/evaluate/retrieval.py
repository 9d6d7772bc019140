"""`llm.retrieval`: scores by task and length, and how far they hold."""

import logging
from collections.abc import Sequence
from typing import Any

from llm.evaluate.suite import Suite, default_lengths, summary
from llm.inference.model import Model

log = logging.getLogger(__name__)

THRESHOLD = 0.856  # RULER's: what Llama 2 7B scores at 4,096 tokens

type Result = dict[str, Any]


def retrieval(
    model: Model, tasks: str | Sequence[str], lengths: int | Sequence[int] = (), **settings: Any
) -> Result:
    """By default at a quarter, a half and all of the trained length.

    The settings are keys of a run file's `evaluate`.
    """
    results, lengths = (
        [],
        lengths or default_lengths(model.config, [model.config.max_length // n for n in (4, 2, 1)]),
    )
    suite = Suite.parse({"tasks": tasks, "lengths": lengths, **settings})
    for trial in suite.trials(model.tokenizer, model.config):
        results.append(result := trial.run(model, trial.inputs()))  # type: ignore[arg-type]
        log.info("%s", headline(result))
    means = by_length(results)
    passed = [row["length"] for row in means if row["score"] > THRESHOLD]
    figures = {
        "results": results,
        "by_length": means,
        "effective_length": max(passed, default=None),
    }
    return figures | model.in_force


def by_length(results: Sequence[Result]) -> list[Result]:
    """The mean of the tasks that have scores."""
    scores: dict[int, list[float]] = {}
    for result in results:
        if "score" in result:
            scores.setdefault(result["length"], []).extend([result["score"]] * result["samples"])
    return [{"length": length, **summary(each)} for length, each in sorted(scores.items())]


def headline(result: Result) -> str:
    figure = f"{result['score']:.0%}" if "score" in result else f"loss {result['loss']:.4f}"
    return f"{result['task']} at {result['length']:,}: {figure}"
