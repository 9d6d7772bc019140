"""Which scaling to ship, and the lines that ask for it."""

import json
import math
import shlex
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import yaml

from llm.checkpoint.hf.rope import rope as hf_rope
from llm.evaluate.retrieval import THRESHOLD, Result, by_length
from llm.model.config import ModelConfig
from llm.model.rescaling import as_published
from llm.ops.rope import Rope

TOLERANCE = 0.2
"""Nats that a longer context may cost on any eighth of the text. A mean would hide a bad end."""


def label(config: ModelConfig) -> str:
    if not isinstance(rope := config.position, Rope):
        return rope.type
    return f"{rope.scaling.type} x{rope.scaling.factor:.4g}" if rope.scaling else "none"


def judge(
    configs: Mapping[str, ModelConfig],
    results: Sequence[Result],
    at_ease: Result | None,
    folder: Path,
) -> Result:
    """`at_ease` is the checkpoint's own loss on the same text, at a length that it knows."""
    longest = max(result["length"] for result in results)
    rows: list[Result] = [
        {"scaling": name}
        | _standing([result for result in results if result["scaling"] == name], at_ease)
        | _frequencies(config, longest)
        for name, config in configs.items()
    ]
    sound = [row for row in rows if math.isfinite(row["loss"] or 0)]
    level = [row for row in sound if row["usable_length"] == longest] or sound
    floor = max(((row["score_interval"] or [0])[0] for row in level), default=0)
    level = [row for row in level if (row["score"] or 0) >= floor and (row["loss"] or row["score"])]
    if not level:
        reason = f"No scaling works at {longest:,} tokens; try a shorter length, or fine-tune."
        return {"recommendation": {"scaling": None, "reason": reason}, "scalings": rows}
    best = min(level, key=lambda row: (row["loss"] or 0, -(row["score"] or 0), -row["mean_score"]))
    name, usable = best["scaling"], best["usable_length"]
    facts = [f"loss {best['loss']:.3f}"] if best["loss"] is not None else []
    facts += [f"retrieval {best['score']:.0%}"] if best["score"] is not None else []
    reason = f"{name} is best at {longest:,} tokens, with {' and '.join(facts)}."
    if usable != longest:
        reach = f"only up to {usable:,}" if usable else "at none of these lengths"
        reason += f" But it holds up {reach}; fine-tune it at the length that you need."
    elif failed := best["failed_lengths"]:
        reason += f" But it falls short at {', '.join(f'{n:,}' for n in failed)}."
    # Named by its content, so that it replaces no file that a command already names.
    file = folder / f"rope-{zlib.crc32(configs[name].position.model_dump_json().encode()):08x}.json"
    lines = config_lines(configs[name], file)
    return {"recommendation": {"scaling": name, "reason": reason, **lines}, "scalings": rows}


def _standing(results: Sequence[Result], at_ease: Result | None) -> Result:
    losses = {result["length"]: result for result in results if "loss" in result}
    scores = {row["length"]: row for row in by_length(results)}
    lengths = sorted(losses.keys() | scores)

    def holds(length: int) -> bool:
        excess = np.subtract(losses[length]["by_eighth"], at_ease["by_eighth"]) if at_ease else 0
        return np.max(excess) <= TOLERANCE and (not scores or scores[length]["score"] > THRESHOLD)

    last = scores.get(lengths[-1], {})
    return {
        "loss": losses.get(lengths[-1], {}).get("loss"),
        "score": last.get("score"),
        "score_interval": last.get("interval"),
        "mean_score": float(np.mean([row["score"] for row in scores.values()] or 0)),
        "usable_length": max(filter(holds, lengths), default=None),
        "failed_lengths": [length for length in lengths if not holds(length)],
    }


def _frequencies(config: ModelConfig, length: int) -> Result:
    if not isinstance(rope := config.position, Rope):
        return {"rope": None}
    plain = Rope(theta=rope.theta).spectrum(config.head_size).short
    spectrum = rope.spectrum(config.head_size)
    return {
        "rope": rope.model_dump(mode="json"),
        "wavelengths": (2 * math.pi / plain).tolist(),
        "slowed_by": (
            plain / np.asarray(spectrum.frequencies(jnp.array([[length]])))[0, 0]
        ).tolist(),
        "magnitude": float(spectrum.magnitude),
    }


def config_lines(config: ModelConfig, file: object) -> dict[str, Any]:
    """For a command, a run file and a Hugging Face config.json. `file` will hold the settings."""
    if not isinstance(rope := config.position, Rope):
        return {}
    settings: dict[str, Any] = {"type": "none"}
    if rope.scaling:
        stated = rope.scaling.model_dump(mode="json", exclude_defaults=True)
        settings = {"type": rope.scaling.type} | stated
    options = [
        f"--{key.replace('_', '-').replace('type', 'rope')} {value}"
        for key, value in settings.items()
    ]
    plain = settings.keys() <= {"type", "factor", "original_length"}
    line = yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, width=math.inf)
    exported = config.replace(position=rope.portable(config.head_size))
    longer = {"max_position_embeddings": as_published(config).max_length}
    return {
        "settings": settings,
        "file": None if plain else str(file),
        "options": " ".join(options) if plain else f"--rope {shlex.quote(str(file))}",
        "run_file": f"rope: {line.strip()}",
        "config_json": json.dumps(longer | hf_rope().write(exported)),
    }
