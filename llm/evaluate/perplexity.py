"""`llm.perplexity`: the loss on some text, in all and by position, in one pass."""

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pydantic

from llm import hardware
from llm.config import Config, Count
from llm.data.config import files_at
from llm.errors import UserError
from llm.evaluate import intervals
from llm.evaluate.scoring import Scores, score
from llm.evaluate.windows import Window, windows
from llm.inference.model import Model

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_RANGES = 32  # of positions, at most


class _Request(Config):
    length: int = pydantic.Field(ge=2, le=1 << 24)
    stride: Count | None
    max_windows: Count | None

    @pydantic.model_validator(mode="after")
    def _no_gaps(self) -> Self:
        if (self.stride or 0) > self.length:
            raise ValueError("a stride above the length would leave text out")
        return self


def perplexity(
    model: Model,
    files: Paths,
    length: int,
    *,
    stride: int | None = None,
    max_windows: int | None = None,
    text_field: str = "text",
) -> dict[str, Any]:
    """Windows of `length` tokens start `stride` apart; by default they do not overlap."""
    request = _Request.parse({"length": length, "stride": stride, "max_windows": max_windows})
    length, stride = request.length, request.stride or request.length
    model.config.check_length(length)
    found = files_at(files, text_field)
    chosen = list(
        itertools.islice(windows(found, model.tokenizer, length, stride), request.max_windows)
    )
    if not chosen:
        raise UserError(
            f"{found[0].path}: no document has two tokens, so there is nothing to score"
        )
    return (
        summarise(model, chosen, score(model, chosen))
        | {"length": length, "stride": stride}
        | model.in_force
    )


def summarise(model: Model, chosen: Sequence[Window], scores: Scores) -> dict[str, Any]:
    nats = np.concatenate(scores.nats)
    places = np.concatenate([np.arange(window.context, len(window.ids)) for window in chosen])

    def size_of(ids: np.ndarray) -> int:
        return len(model.tokenizer.decode(ids.tolist()).encode())

    # As a difference, since alone a part can lose a space, or begin inside a character.
    size = sum(size_of(window.ids) - size_of(window.ids[: window.context]) for window in chosen)
    loss = float(nats.mean())
    return {
        "loss": loss,
        "interval": intervals.of_series(nats),
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": loss * len(nats) / math.log(2) / size if size else None,
        "tokens": len(nats),
        "windows": len(chosen),
        "tokens_per_second": len(nats) / scores.seconds,
        "seconds_per_window": scores.seconds / len(chosen),
        "peak_memory_bytes": hardware.peak_memory_bytes(),
        "by_position": _by_position(np.bincount(places, nats), np.bincount(places)),
    }


def _by_position(nats: np.ndarray, counts: np.ndarray) -> list[dict[str, Any]]:
    """In ranges whose size is a power of two, so that usual training lengths lie between them."""
    reach = len(counts)
    size = 1 << ((reach - 1) // _RANGES).bit_length()
    spans = [(max(start, 1), min(start + size, reach)) for start in range(0, reach, size)]
    return [
        {"first": a, "last": b - 1, "loss": float(nats[a:b].sum() / tokens), "tokens": tokens}
        for a, b in spans
        if (tokens := int(counts[a:b].sum()))
    ]
