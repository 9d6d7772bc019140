"""`llm.inspect`."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llm.checkpoint.sources import architecture, tokenizer_of
from llm.errors import UserError
from llm.files import local_path, new_folder
from llm.inference.loading import load
from llm.inference.model import Model
from llm.inspection import summary
from llm.model.inside import Inside


def inspect(
    source: str | os.PathLike[str],
    text: str | None = None,
    *,
    target: str | None = None,
    output: str | os.PathLike[str] | None = None,
    layers: Sequence[int] | None = None,
    experts: bool = False,
    induction: bool = False,
    dtype: str = "float32",
) -> dict[str, Any]:
    """A summary, and the tokens of `text`. Weights are read only for what needs them.

    `output` is a new folder for the arrays and pictures, with each head of `layers` or of all.
    """
    figures = summary.summary(config := architecture(source))
    if text is None and (experts or target or (output and not induction)):
        raise UserError("attention, states and the experts' load are those of a text; give one")
    if experts and not config.experts:
        raise UserError(f"{source} has no experts")
    if wrong := [n for n in layers or () if not 0 <= n < max(config.layers, config.encoder_layers)]:
        raise UserError(f"there is no layer {wrong[0]}; they are counted from 0")
    if text is not None:
        figures["text"] = summary.tokens(tokenizer_of(source), text)
    if not (output or experts or induction):
        return figures
    with new_folder(local_path(output)) if output else contextlib.nullcontext() as folder:
        model, arrays = load(source, dtype), dict[str, np.ndarray]()
        inside = None if text is None else model.inside(text, target, attention=bool(output))
        if inside and inside.expert_load is not None:
            arrays["expert_load"] = inside.expert_load
        if induction:
            arrays["induction"] = model.induction_scores()
        if folder:
            _write(folder, model, inside, arrays, layers)
    return figures | {name: values.tolist() for name, values in arrays.items()}


def _write(
    folder: Path,
    model: Model,
    inside: Inside | None,
    by_layer: dict[str, np.ndarray],
    layers: Sequence[int] | None,
) -> None:
    from llm.inspection import pictures  # slow to import

    labels = {
        "expert_load": ("expert", "load; 1 is even"),
        "induction": ("head", "induction score"),
    }
    for name, values in by_layer.items():
        pictures.by_layer(values, *labels[name]).savefig(folder / f"{name}.png", dpi=110)
    arrays: dict[str, Any] = dict(by_layer)
    for part in ("ids", "states", "attention") if inside else ():
        arrays |= {f"{key}_{part}": values for key, values in getattr(inside, part).items()}
    np.savez(folder / "arrays.npz", **arrays)
    for kind, maps in inside.attention.items() if inside else ():
        sides = ("decoder", "encoder") if kind == "cross" else (kind, kind)
        queries, keys = ([*map(model.tokenizer.spelling, arrays[f"{s}_ids"])] for s in sides)
        chosen = [n for n in range(len(maps)) if layers is None or n in layers]
        for name, figure in pictures.of_attention(kind, maps, queries, keys, chosen):
            figure.savefig(folder / f"{name}.png", dpi=100)
