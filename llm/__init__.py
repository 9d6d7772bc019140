"""Ropewalk: train transformers in JAX, and generate from them."""

import importlib
from typing import Any

# Imported on first use, so that `ropewalk --help` does not wait for JAX.
_HOMES = {
    "load": "llm.inference.loading",
    "Model": "llm.inference.model",
    "convert": "llm.checkpoint.conversion",
    "load_config": "llm.training.config",
    "train": "llm.training.loop",
    "plan": "llm.training.forecast",
    "perplexity": "llm.evaluate.perplexity",
    "retrieval": "llm.evaluate.retrieval",
    "sweep": "llm.evaluate.sweep",
    "search": "llm.evaluate.search",
    "quantize": "llm.evaluate.shrinking",
    "inspect": "llm.inspection.report",
    "sweep_scaling": "llm.training.grid",
    "fit_scaling": "llm.scaling.fitting",
    "UserError": "llm.errors",
    "Diverged": "llm.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'llm' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
