"""Turns files into one stream of token ids, in parallel and in bounded memory."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from llm.data import examples
from llm.data.dialogues import Dialogue, Dialogues, read_dialogues
from llm.data.readers import File, Piece, pieces, token_array
from llm.data.tokenizer import Tokenizer
from llm.data.turns import Speller
from llm.errors import UserError

CHUNK_LENGTH = 1 << 21  # characters or ids
CHUNK_DIALOGUES = 512


class Chunk(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray
    """The indices in `ids` at which documents start."""


def encode_files(
    files: Sequence[File], tokenizer: Tokenizer, seat: int = 0, team: int = 1, closed: bool = True
) -> Iterator[Chunk]:
    """Chunk `seat` and every `team`-th after it. The others are read, but not tokenized.

    Unless `closed`, a text ends only with what the tokenizer itself adds.
    """
    tasks = _tasks(files, tokenizer, tokenizer.ending if closed else tokenizer.suffix)
    # The tokenizer has its own threads. Two calls at once keep them busy while Python reads.
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(operator.call, itertools.islice(tasks, seat, None, team), buffersize=2)


def _tasks(
    files: Sequence[File], tokenizer: Tokenizer, ending: list[int]
) -> Iterator[Callable[[], Chunk]]:
    if files and isinstance(wanted := files[0].columns, Dialogues):
        speller = Speller(tokenizer, wanted.plain)
        stream = (each for file in files for each in read_dialogues(file.path, wanted))
        for dialogues in itertools.batched(stream, CHUNK_DIALOGUES, strict=False):
            yield functools.partial(_encode_dialogues, dialogues, wanted, speller)
        return
    for holds_tokens, alike in itertools.groupby(files, lambda file: file.holds_tokens):
        if holds_tokens:
            for file in alike:
                array = token_array(file, tokenizer.vocab_size)
                for offset in range(0, array.size, CHUNK_LENGTH):
                    yield functools.partial(_array_chunk, file, array, offset, tokenizer)
        else:
            texts = itertools.chain.from_iterable(map(pieces, alike))
            # A tiny document costs more than its characters.
            for group in in_groups(texts, lambda piece: len(piece.text) + 16, CHUNK_LENGTH):
                yield functools.partial(_encode, group, tokenizer, ending)


def in_groups[T](items: Iterable[T], size_of: Callable[[T], int], least: int) -> Iterator[list[T]]:
    """Each group but the last has just reached the size `least`."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= least:
            yield group
            group, size = [], 0
    if group:
        yield group


def _encode(group: list[Piece], tokenizer: Tokenizer, ending: list[int]) -> Chunk:
    """A document is the tokenizer's own prefix, the text, and `ending`."""
    # Many tokenizers put a space before a text. To keep it out of the middle of a document, a
    # later piece is encoded behind an anchor, whose tokens are then dropped.
    anchors = dict(zip("a0\n", tokenizer.encode_plain(list("a0\n")), strict=True))

    def without_anchor(row: list[int], text: str) -> list[int]:
        for anchor, lead in anchors.items():
            row = row if anchor == "a" else tokenizer.encode_plain([anchor + text])[0]
            if lead and row[: len(lead)] == lead:  # else it has merged with the text
                return row[len(lead) :]
        return tokenizer.encode_plain([text])[0]

    rows = tokenizer.encode_plain([p.text if p.first else "a" + p.text for p in group])
    ids: list[int] = []
    starts = []
    for piece, row in zip(group, rows, strict=True):
        row = tokenizer.prefix + row if piece.first else without_anchor(row, piece.text)
        if piece.last:
            row += ending
        if piece.label is not None:
            row = [piece.label]
        if piece.first:
            row = row or [0]  # a document never vanishes, since pairs are counted off in twos
            starts.append(len(ids))
        ids += row
    return Chunk(np.array(ids, np.int64), np.array(starts, np.int64))


def _encode_dialogues(group: Sequence[Dialogue], wanted: Dialogues, speller: Speller) -> Chunk:
    documents = [ids for each in group for ids in examples.documents(each, wanted, speller)]
    return Chunk(np.concatenate(documents), np.cumsum([0, *map(len, documents[:-1])]))


def _array_chunk(file: File, array: np.ndarray, offset: int, tokenizer: Tokenizer) -> Chunk:
    """A document starts with each row, and after each end token."""
    ids = np.asarray(array.flat[offset : offset + CHUNK_LENGTH])
    if len(wrong := np.flatnonzero((ids < 0) | (ids >= tokenizer.vocab_size))):
        raise UserError(
            f"{file.path}: id {ids[wrong[0]]} at index {offset + wrong[0]} is not among the "
            f"tokenizer's {tokenizer.vocab_size}; check the tokenizer and token_dtype"
        )
    starts = np.append(array.flat[offset - 1], ids[:-1]) == tokenizer.eos_id
    starts[-offset % array.shape[-1] :: array.shape[-1]] = True
    return Chunk(ids, np.flatnonzero(starts))
