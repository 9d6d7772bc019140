"""Cuts documents into the windows that a model scores, and packs them into rows."""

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
    whole: bool = True
    """If not, the last token is only a target, and does not count in the sequence's length."""

    @property
    def inputs(self) -> np.ndarray:
        return self.ids if self.whole else self.ids[:-1]


def windows(
    files: Sequence[File], tokenizer: Tokenizer, length: int, stride: int
) -> Iterator[Window]:
    """Each document's, from its first token. No token is scored twice. Files are read lazily."""
    rest, context = np.zeros(0, np.int64), 1

    def last() -> Iterator[Window]:
        if len(rest) > context:
            yield Window(rest, context)

    for chunk in encode_files(files, tokenizer, closed=False):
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
        if len(window.inputs) > room:
            rows.append([])
            room = length
        rows[-1].append(window)
        room -= len(window.inputs)
    return rows


def batch_of(rows: Sequence[Sequence[Window]], count: int, length: int) -> Batch:
    """Padded to `count` rows."""
    ids, segments, positions, targets, scored = np.zeros((5, count, length), np.int32)
    for number, row in enumerate(rows):
        start = 0
        for segment, window in enumerate(row, 1):
            size, last = len(window.inputs), start + len(window.ids) - 1
            place, predicting = (
                np.s_[number, start : start + size],
                np.s_[number, start + window.context - 1 : last],
            )
            ids[place], segments[place], positions[place] = window.inputs, segment, range(size)
            targets[predicting], scored[predicting] = window.ids[window.context :], 1
            start += size
    return Batch(Tokens(ids, segments, positions), targets, scored)
