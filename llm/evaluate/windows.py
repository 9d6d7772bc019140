"""Cuts documents into the windows that a model scores, and packs them into rows."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from llm.data.encoding import encode_files
from llm.data.readers import File
from llm.data.tokenizer import Tokenizer
from llm.tokens import Batch, Tokens


class Window(NamedTuple):
    ids: np.ndarray
    context: int
    """How many of the first tokens are only read."""


def windows(
    files: Sequence[File], tokenizer: Tokenizer, length: int, stride: int
) -> Iterator[Window]:
    """Each document's, from its first token. No token is scored twice. Files are read lazily."""
    plain = copy.copy(tokenizer)
    plain.eos_id = None  # so a document gets only the special tokens that the tokenizer adds itself
    rest, context = np.zeros(0, np.int64), 1

    def last() -> Iterator[Window]:
        if len(rest) > context:
            yield Window(rest, context)

    for chunk in encode_files(files, plain):
        for number, part in enumerate(np.split(chunk.ids, chunk.starts)):
            if number:
                yield from last()
                rest, context = rest[:0], 1
            rest = np.append(rest, part)
            while len(rest) >= length:
                yield Window(rest[:length], context)
                rest, context = rest[stride:], max(1, length - stride)
    yield from last()


def pack(windows: Iterable[Window], length: int) -> list[list[Window]]:
    rows: list[list[Window]] = []
    room = 0
    for window in windows:
        if len(window.ids) > room:
            rows.append([])
            room = length
        rows[-1].append(window)
        room -= len(window.ids)
    return rows


def batch_of(rows: Sequence[Sequence[Window]], count: int, length: int) -> Batch:
    """Padded to `count` rows."""
    ids, segments, positions, scored = np.zeros((4, count, length), np.int32)
    for number, row in enumerate(rows):
        start = 0
        for segment, window in enumerate(row, 1):
            place = np.s_[number, start : (start := start + len(window.ids))]
            ids[place], segments[place], positions[place] = (
                window.ids,
                segment,
                range(len(window.ids)),
            )
            scored[place] = positions[place] >= window.context
    return Batch(Tokens(ids, segments, positions), np.roll(ids, -1, 1), np.roll(scored, -1, 1))
