"""`llm.perplexity`: the loss on some text, in all and by position, in one pass."""

import itertools
import math
import os
import time
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
import pydantic
from rich.progress import track

from llm import hardware, messages
from llm.cluster import hosts
from llm.config import Config, Count
from llm.data.config import DataConfig
from llm.errors import UserError
from llm.evaluate.windows import batch_of, pack, windows
from llm.generate.decode import bucket
from llm.inference import Model
from llm.model.transformer import Transformer
from llm.model.weights import Params
from llm.ops.cross_entropy import token_nats
from llm.ops.rope import Rope
from llm.sharding import ACTIVATION_RULES, gathered, place, shards
from llm.tokens import Batch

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
    length, stride, config = request.length, request.stride or request.length, model.config
    if config.type != "decoder":
        raise UserError(f"perplexity needs a decoder, and this is an {config.type}")
    config.check_length(length)
    paths = [files] if isinstance(files, str | os.PathLike) else files
    data = DataConfig.parse({"train": list(map(str, paths)), "text_field": text_field})
    found = windows(data.files(data.train), model.tokenizer, length, stride)
    rows = pack(itertools.islice(found, request.max_windows), length)
    if not rows:
        raise UserError(f"{paths[0]}: no document has two tokens, so there is nothing to score")
    if (top := max(window.ids.max() for row in rows for window in row)) >= config.vocab_size:
        raise UserError(f"token id {top} is outside the model's vocabulary of {config.vocab_size}")
    with jax.set_mesh(model.mesh):
        nats, counts, seconds = _score(model, rows)
    tokens, loss = int(counts.sum()), float(nats.sum() / counts.sum())
    scored = (window.ids[window.context :].tolist() for row in rows for window in row)
    size = sum(len(model.tokenizer.decode(ids).encode()) for ids in scored)
    rope = config.position if isinstance(config.position, Rope) else None
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": loss * tokens / math.log(2) / size if size else None,
        "tokens": tokens,
        "windows": sum(map(len, rows)),
        "tokens_per_second": tokens / seconds,
        "by_position": _by_position(nats, counts),
        "length": length,
        "stride": stride,
        "trained_length": config.max_length,
        "rope": rope and rope.model_dump(mode="json"),
        "dtype": model.transformer.execution.dtype,
    }


def _score(model: Model, rows: list) -> tuple[np.ndarray, np.ndarray, float]:
    """The summed loss and the number of tokens at each position of a window, and the seconds."""
    longest = max(sum(len(window.ids) for window in row) for row in rows)
    ring, parts = 2 * shards(ACTIVATION_RULES["T"]), shards(ACTIVATION_RULES["B"])
    length = -(-bucket(longest, 16) // ring) * ring
    each = max(1, (2048 if hardware.on_cpu() else 32768) // length)
    count = parts * min(each, -(-len(rows) // parts))
    step = jax.jit(_nats, static_argnums=0, compiler_options=hardware.compiler_options())
    step = step.lower(model.transformer, model.params, batch_of([], count, length)).compile()  # type: ignore[assignment]
    nats, counts = np.zeros((2, length))
    started, shown = time.perf_counter(), messages.console.is_terminal and hosts.is_first()
    starts = range(0, len(rows), count)
    for start in track(
        starts, "scoring", console=messages.console, transient=True, disable=not shown
    ):
        batch = batch_of(rows[start : start + count], count, length)
        scored = batch.weights > 0
        places = batch.tokens.positions[scored] + 1  # of the tokens that are predicted
        nats += np.bincount(places, np.asarray(step(model.params, batch))[scored], length)
        counts += np.bincount(places, minlength=length)
    return nats, counts, time.perf_counter() - started


def _nats(model: Transformer, params: Params, batch: Batch) -> jax.Array:
    tokens, targets = jax.tree.map(lambda x: place(x, "BT"), (batch.tokens, batch.targets))
    return gathered(token_nats(model.run(params, tokens).hidden, model.readout(params), targets))


def _by_position(nats: np.ndarray, counts: np.ndarray) -> list[dict[str, Any]]:
    """In ranges whose size is a power of two, so that usual training lengths lie between them."""
    reach = int(np.flatnonzero(counts)[-1]) + 1
    size = 1 << ((reach - 1) // _RANGES).bit_length()
    spans = [(max(start, 1), min(start + size, reach)) for start in range(0, reach, size)]
    return [
        {"first": a, "last": b - 1, "loss": float(nats[a:b].sum() / tokens), "tokens": tokens}
        for a, b in spans
        if (tokens := int(counts[a:b].sum()))
    ]
