"""`llm.search`: tunes a scaling for one length on one text, and judges it on another."""

import logging
import math
import os
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pydantic

from llm.cluster import hosts
from llm.config import Config, Count
from llm.data.config import files_at
from llm.errors import UserError
from llm.evaluate import advice, intervals
from llm.evaluate.perplexity import Paths
from llm.evaluate.scoring import score
from llm.evaluate.suite import long_windows
from llm.evaluate.windows import Window
from llm.files import local_path, write_json
from llm.inference.model import Model
from llm.model.rescaling import is_kind, unscaled_length
from llm.ops.rope import Rope

log = logging.getLogger(__name__)

_KNOTS = 6  # between which LongRoPE's list is interpolated
_FIRST_STEP, _LAST_STEP = 0.4, 0.02  # in the logarithm of a setting
_PACE = {"attention_factor": 0.2, "beta_fast": 2, "beta_slow": 2}


class _Request(Config):
    rope: Literal["linear", "pi", "ntk", "dynamic", "yarn", "llama3", "longrope"]
    length: int = pydantic.Field(ge=2, le=1 << 24)
    trials: Count
    max_windows: Count


def search(
    model: Model,
    text: Paths,
    held_out: Paths,
    length: int,
    *,
    rope: str = "yarn",
    trials: int = 40,
    max_windows: int = 2,
    original_length: int | None = None,
    text_field: str = "text",
    output: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Tunes a scaling on `text`, from its usual settings, and judges it on `held_out`."""
    request = _Request.parse(
        {"rope": rope.lower(), "length": length, "trials": trials, "max_windows": max_windows}
    )
    if output is not None and (is_kind(str(output)) or hosts.from_first(local_path(output).exists)):
        raise UserError(f"{output}: the output must be a new .json file")
    original = original_length or unscaled_length(model.config)
    model.rescaled("none")  # refuses a model that has no RoPE
    if not 0 < original < length:
        raise UserError(f"the length must be above the original one, {original:,}")
    start, settings_of = _space(model, request.rope, length / original, original)
    tuning, judging = (
        long_windows(files_at(paths, text_field), model.tokenizer, length, request.max_windows)
        for paths in (text, held_out)
    )
    if any(np.array_equal(a.ids, b.ids) for a in tuning for b in judging):
        raise UserError("the held-out text is the text that is tuned on; give another")

    def nats(point: dict[str, float], windows: list[Window]) -> np.ndarray:
        return np.concatenate(score(model.rescaled(settings_of(point)), windows).nats)

    def kept(point: dict[str, float]) -> dict[str, Any]:
        """Written at each gain, so that an interrupt leaves the best so far."""
        lines = advice.config_lines(
            model.rescaled(settings_of(point)).config, output or "rope.json"
        )
        if output is not None and hosts.is_first():
            write_json(local_path(output), lines["settings"])
        return lines

    best, losses = _descend(lambda p: float(nats(p, tuning).mean()), start, request.trials, kept)
    before, after, tuned = (
        nats(start, judging),
        nats(best, judging),
        model.rescaled(settings_of(best)),
    )
    return {
        "length": length,
        "trials": len(losses),
        "tuning": {"before": losses[0], "after": min(losses)},
        "held_out": {
            "before": float(before.mean()),
            "after": float(after.mean()),
            "gain_interval": intervals.of_series(before - after),
        },
        **kept(best),
        **tuned.in_force,
    }


def _space(
    model: Model, kind: str, factor: float, original: int
) -> tuple[dict[str, float], Callable[[dict[str, float]], dict[str, Any]]]:
    """The first point, and the settings that a point stands for."""
    common = {"type": kind, "factor": factor, "original_length": original}
    yarn = model.rescaled(common | {"type": "yarn"}).config.position
    assert isinstance(yarn, Rope) and yarn.scaling
    if kind != "longrope":
        own: dict[str, dict[str, float]] = {
            "yarn": {"attention_factor": yarn.scaling.magnitude, "beta_fast": 32, "beta_slow": 1},
            "llama3": {"low_freq_factor": 1, "high_freq_factor": 4},
        }
        start = {"factor": factor, **own.get(kind, {})}
        return start, lambda point: common | _in_order(point)
    size = model.config.head_size
    usual = Rope(theta=yarn.theta).spectrum(size).short / yarn.spectrum(size).short
    knots = np.linspace(0, size // 2 - 1, _KNOTS)

    def settings_of(point: dict[str, float]) -> dict[str, Any]:
        bends = np.log([point[f"knot {n}"] for n in range(_KNOTS)])
        long = usual * np.exp(np.interp(range(size // 2), knots, bends))
        lists = {"short_factor": [1] * len(long), "long_factor": long.round(4).tolist()}
        return common | lists | {"attention_factor": point["attention_factor"]}

    start = {"attention_factor": yarn.scaling.magnitude}
    return start | {f"knot {n}": 1 for n in reversed(range(_KNOTS))}, settings_of


def _in_order(point: dict[str, float]) -> dict[str, float]:
    """As transformers requires."""
    floors = {"factor": 1, "beta_fast": point.get("beta_slow", 0)}
    floors["high_freq_factor"] = round(1.01 * point.get("low_freq_factor", 0), 4)
    return {name: max(value, floors.get(name, 0)) for name, value in point.items()}


def _descend(
    loss_of: Callable[[dict[str, float]], float],
    best: dict[str, float],
    trials: int,
    keep: Callable[[dict[str, float]], object] = lambda _: None,
) -> tuple[dict[str, float], list[float]]:
    """One setting at a time. Its step turns round when it fails, and halves when both ways have."""
    losses = [loss_of(best)]
    steps, failures = dict.fromkeys(best, _FIRST_STEP), dict.fromkeys(best, 0)
    while len(losses) < trials and (names := [n for n in steps if abs(steps[n]) > _LAST_STEP]):
        for name in names[: trials - len(losses)]:
            point = best | {name: round(best[name] * math.exp(steps[name] * _PACE.get(name, 1)), 4)}
            if (loss := loss_of(point)) < min(losses):
                best, failures[name] = point, 1  # the way back is known to be worse
                keep(best)
            else:
                failures[name] += 1
                steps[name] *= -1 if failures[name] % 2 else -0.5
            losses.append(loss)
            log.info("trial %d/%d: loss %.4f, best %.4f", len(losses), trials, loss, min(losses))
    return best, losses
