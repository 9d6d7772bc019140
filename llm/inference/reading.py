"""Runs whole texts through a model, with no cache."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import numpy as np

from llm import hardware
from llm.data.batches import stacked
from llm.data.pairs import joined
from llm.data.trees import pack
from llm.model.transformer import Program
from llm.sharding import ACTIVATION_RULES, gathered, shards
from llm.tokens import Tokens, bucket

type Wanted = Literal["logits", "states"]

_PACKED_LENGTH = 512


def rows_at_once(rows: int, length: int) -> int:
    """Under the model's mesh."""
    parts, budget = shards(ACTIVATION_RULES["B"]), 2048 if hardware.on_cpu() else 32768
    return parts * min(max(1, budget // length), -(-rows // parts))


def each_text(
    program: Program, texts: Sequence[list[int]], wanted: Wanted
) -> Iterator[tuple[int, np.ndarray]]:
    """Each text's number and its values for each token, in any order.

    Texts are packed into rows of one shape, so none pays for the longest, and one program serves.
    """
    if not (sizes := list(map(len, texts))):
        return
    length = bucket(max(*sizes, min(sum(sizes), _PACKED_LENGTH)), 32)
    rows = pack(sizes, length, sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True))
    count = rows_at_once(len(rows), length)
    for some in itertools.batched(rows + [[]] * (-len(rows) % count), count, strict=True):
        tokens = stacked(joined([texts[n] for n in row], length) for row in some)
        for row, values in zip(some, np.asarray(read(wanted, program, tokens, None)), strict=True):
            yield from zip(
                row, np.split(values, np.cumsum([sizes[n] for n in row], dtype=int)), strict=False
            )


@hardware.jit(static_argnums=0)
def read(wanted: Wanted, program: Program, tokens: Tokens, source: Tokens | None) -> jax.Array:
    """Float32, and 0 for padding."""
    output = program.model.run(program.params, tokens, source=source)
    values = output.states
    if wanted == "logits":
        values = program.model.readout(program.params)(output.hidden)
    return gathered(values).astype("float32") * (tokens.segments[..., None] != 0)
