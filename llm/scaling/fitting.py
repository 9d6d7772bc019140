"""`llm.fit_scaling`: a law from a table of runs, with how far it can be trusted."""

import itertools
import math
import os
import re
from typing import Any

import numpy as np

from llm.data.formats import records
from llm.data.text import naming
from llm.errors import UserError
from llm.files import local_path, location
from llm.scaling.law import EXPONENTS, Law, Runs, fit, resampled

MAX_RUNS = 10_000
_THOUSANDS = re.compile(r"\d{1,3}([,._\s]\d{3})+")


def fit_scaling(
    table: str | os.PathLike[str],
    *,
    flops: float | None = None,
    served: float = 0,
    bootstrap: int = 200,
    plot: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """A law for a table of runs, and the best size and token count for any `flops`."""
    if not 20 <= bootstrap <= 100_000:
        raise UserError(f"bootstrap takes 20 to 100,000 resamples, not {bootstrap}")
    if served and flops is None:
        raise UserError("the tokens to be served need a budget in FLOPs")
    if flops is not None and not (0 <= served < math.inf and 6 + 2 * served < flops < math.inf):
        raise UserError(f"{flops:g} FLOPs cannot train a model and serve {served:g} tokens")
    runs = read_runs(table)
    law = fit(runs)
    others = resampled(runs, law, bootstrap)
    errors = abs(law.loss(runs.parameters, runs.tokens) / runs.loss - 1)
    intervals = _intervals([each._asdict() for each in others])
    figures: dict[str, Any] = law._asdict() | {
        "intervals": intervals,
        "runs": len(runs.loss),
        "mean_error": float(errors.mean()),
        "largest_error": float(errors.max()),
        "doubts": _doubts(runs, law, intervals, errors.mean()),
    }
    if flops:
        figures["best"] = law.best(flops, served) | {
            "flops": flops,
            "served": served,
            "intervals": _intervals([each.best(flops, served) for each in others]),
        }
        trained = 6 * figures["best"]["parameters"] * figures["best"]["tokens"]
        figures["best"]["beyond_runs"] = trained / float((6 * runs.parameters * runs.tokens).max())
    if plot:
        from llm.scaling import plots  # slow to import

        plots.save(runs, law, local_path(plot))
    return figures


def read_runs(table: str | os.PathLike[str]) -> Runs:
    with naming(path := location(table)):
        rows = [
            [number(place, *cell) for cell in zip(Runs._fields, values, strict=True)]
            for place, values in itertools.islice(records(path, Runs._fields), MAX_RUNS + 1)
        ]
    if not len(Law._fields) < len(rows) <= MAX_RUNS:
        found = len(rows) if len(rows) <= MAX_RUNS else "more"
        raise UserError(f"{table}: a law is fitted to 6 to {MAX_RUNS:,} runs, and this has {found}")
    return Runs(*np.array(rows).T)


def number(place: str, name: str, value: Any) -> float:
    """A spreadsheet writes counts with separators, and a loss perhaps with a decimal comma."""
    text = str(value).strip()
    if name != "loss" and isinstance(value, str) and _THOUSANDS.fullmatch(text):
        if re.fullmatch(r"\d+\.\d+", text):
            raise UserError(f"{place}: {text} may be a fraction or thousands; write it in full")
        text = re.sub(r"\D", "", text)
    try:
        found = float(text.replace(",", "."))
    except ValueError:
        found = math.nan
    if not (1e-9 if name == "loss" else 1) <= found < 1e30:
        raise UserError(f"{place}: {name} must be a positive number, not {value!r:.40}")
    return found


def _intervals(samples: list[dict[str, float]]) -> dict[str, list[float]]:
    columns = {name: [each[name] for each in samples] for name in samples[0]}
    return {name: np.quantile(values, [0.05, 0.95]).tolist() for name, values in columns.items()}


def _doubts(runs: Runs, law: Law, intervals: dict[str, list[float]], error: float) -> list[str]:
    """Why these runs cannot pin the law down. Noiseless ones can fit perfectly and still not."""
    doubts, logs = [], np.log(runs[:2])
    for name, exponent, values in zip(
        ("sizes", "token counts"), ("alpha", "beta"), logs, strict=True
    ):
        if len(np.unique(values.round(1))) < 3 or np.ptp(values) < np.log(3):
            doubts += [f"{exponent} needs three or more {name}, over a factor of 3 at least"]
    if not doubts and abs(np.corrcoef(logs)[0, 1]) > 0.98:
        doubts += ["size and tokens change together, so their effects cannot be told apart"]
    if (distinct := np.unique(logs, axis=1).shape[1]) < 10:
        doubts += [f"{distinct} different runs are too few to trust the intervals"]
    if error > 0.02:
        doubts += [f"the law is off by {error:.1%} on the runs themselves"]
    if any(not 1.01 * EXPONENTS[0] < each < 0.99 * EXPONENTS[1] for each in law[3:]):
        doubts += ["an exponent is at the end of its range"]
    for name in ("E", "alpha", "beta"):
        low, high = intervals[name]
        if high > 2 * low:
            doubts += [f"{name} could be anything from {low:.3g} to {high:.3g}"]
    if 0.01 * runs.loss.min() > law.E:
        doubts += ["the losses show no sign of a floor, so E is not known"]
    if (
        min(law.A / runs.parameters.min() ** law.alpha, law.B / runs.tokens.min() ** law.beta)
        < 0.003 * runs.loss.min()
    ):
        doubts += ["the loss does not fall with both size and tokens"]
    return doubts
