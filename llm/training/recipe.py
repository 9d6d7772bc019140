"""The optimizer's settings where a run file leaves them out. docs/training.md has the evidence."""

import math
from collections.abc import Mapping
from typing import Any

from llm.config import Config
from llm.model.config import ModelConfig

_NARROWEST = 128  # below it the rates were not tuned, and rise no further


def for_muon(model: ModelConfig) -> dict[str, Any]:
    """From scratch. An update's spectral norm is the same at any width."""
    width = max(model.width, _NARROWEST)
    if model.type != "decoder" or model.norm_placement == "post":  # these stall at higher rates
        return {"learning_rate": _round(0.04 / math.sqrt(width))}
    return {
        "learning_rate": _round(0.113 / math.sqrt(width)),
        # A table makes the logits too, so its own rate falls with the width, and not its root.
        "table_factor": _round(max(1, math.sqrt(2048 / width))),
        "momentum": 0.85,
        "schedule": {"decay_fraction": 0.4, "final_fraction": 0.0},
    }


def for_fine_tuning(learning_rate: float) -> dict[str, Any]:
    return {"learning_rate": learning_rate, "weight_decay": 0.0}


def filled[C: Config](config: C, usual: Mapping[str, Any]) -> C:
    """What is filled in still counts as left out."""
    copy = config.model_copy()
    for key, value in usual.items():
        if isinstance(value, Mapping):
            vars(copy)[key] = filled(getattr(config, key), value)
        elif key in vars(config) and key not in config.model_fields_set:
            vars(copy)[key] = value
    return copy


def _round(value: float) -> float:
    return float(f"{value:.2g}")
