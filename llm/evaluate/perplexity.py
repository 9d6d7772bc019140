"""`llm.perplexity`: the loss on some text, in all and by position, in one pass."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pydantic

from llm import hardware
from llm.config import Config, Count
from llm.data.config import files_at
from llm.data.encoding import in_groups
from llm.errors import UserError
from llm.evaluate import intervals
from llm.evaluate.scoring import Scores, score
from llm.evaluate.windows import Window, windows
from llm.inference.model import Model

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_RANGES = 32  # of positions, at most
_GROUP_TOKENS = 1 << 20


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
    """The loss on some files, in windows that start `stride` apart, or else do not overlap."""
    request = _Request.parse({"length": length, "stride": stride, "max_windows": max_windows})
    length, stride = request.length, request.stride or request.length
    model.config.check_length(length)
    found = files_at(files, text_field)
    cut = itertools.islice(windows(found, model.tokenizer, length, stride), request.max_windows)
    groups = in_groups(cut, lambda window: len(window.ids), _GROUP_TOKENS)  # for flat memory
    if not (first := next(groups, None)):
        raise UserError(
            f"{found[0].path}: no document has two tokens, so there is nothing to score"
        )
    scored = ((group, score(model, group)) for group in itertools.chain([first], groups))
    return summarise(model, scored) | {"length": length, "stride": stride} | model.in_force


def summarise(model: Model, scored: Iterable[tuple[Sequence[Window], Scores]]) -> dict[str, Any]:
    def size_of(ids: np.ndarray) -> int:
        return len(model.tokenizer.decode(ids.tolist()).encode())

    totals, series = np.zeros((2, 0)), intervals.Series()
    size, count, seconds = 0, 0, 0.0
    for group, scores in scored:
        series.extend(nats := np.concatenate(scores.nats))
        places = np.concatenate([np.arange(window.context, len(window.ids)) for window in group])
        more = np.stack([np.bincount(places, each, totals.shape[1]) for each in (nats, None)])
        more[:, : totals.shape[1]] += totals
        # As a difference, since alone a part can lose a space, or begin inside a character.
        size += sum(size_of(window.ids) - size_of(window.ids[: window.context]) for window in group)
        totals, count, seconds = more, count + len(group), seconds + scores.seconds
    nats_in_all, tokens = totals.sum(1).tolist()
    return {
        "loss": (loss := nats_in_all / tokens),
        "interval": series.interval(loss),
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": nats_in_all / math.log(2) / size if size else None,
        "tokens": int(tokens),
        "windows": count,
        "tokens_per_second": tokens / seconds,
        "seconds_per_window": seconds / count,
        "peak_memory_bytes": hardware.peak_memory_bytes(),
        "by_position": _by_position(*totals),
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
