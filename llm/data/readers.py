"""Reads the documents of files in bounded memory."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pydantic

from llm.buckets import local_file
from llm.config import Config
from llm.data.dialogues import Dialogues, messages_of, read_dialogues
from llm.data.finding import find
from llm.data.formats import RECORD_FORMATS, checked_text, records
from llm.data.text import DECOMPRESSORS, check_utf8, format_of, naming, open_text
from llm.errors import UserError

log = logging.getLogger(__name__)

PIECE_LENGTH = 1 << 16

_LAST_WORD_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)


class ReadOptions(Config):
    separator: str | None = pydantic.Field(default=None, min_length=1, max_length=1024)
    """Splits text files into documents."""
    text_field: str = "text"
    """The key or column that holds the text, in any letter case."""
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    """The type of the ids in a `.bin` file. By default uint16, if that holds the vocabulary."""


class Columns(NamedTuple):
    """The two fields that make a record an example."""

    fields: tuple[str, str]
    labels: tuple[str, ...] = ()
    """If given, the second field is one of these and not a text."""


type Fields = Columns | Dialogues | None
"""What is read from each record; None for running text."""


class File(NamedTuple):
    path: Path
    options: ReadOptions = ReadOptions()
    columns: Fields = None

    @property
    def holds_tokens(self) -> bool:
        return not self.columns and format_of(self.path) in (".npy", ".bin")


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    first: bool
    last: bool
    label: int | None = None
    """If set, the document is this one number."""


def prompts_in(pattern: str) -> list[Any]:
    """The lines of text files, or the `prompt` field of records: a text, ids or messages."""
    found = []
    for path in find(pattern):
        with naming(path):
            if format_of(path) in RECORD_FORMATS:
                for place, (prompt,) in records(path, ["prompt"]):
                    if not (prompt and isinstance(prompt, str | list)):
                        raise UserError(f"{place}: expected a prompt, not {prompt!r:.60}")
                    if isinstance(prompt, list) and isinstance(prompt[0], dict):
                        prompt = messages_of(prompt, place)
                    found.append(prompt)
                continue
            with open_text(path) as lines:
                for number, line in enumerate(lines, 1):
                    check_utf8(line, path, number)
                    found += [line.rstrip("\n")] if line.strip() else []
    if not found:
        raise UserError(f"{pattern} holds no prompts")
    return found


def pieces(file: File) -> Iterator[Piece]:
    """The file's documents, in pieces of bounded length. Blank documents are left out."""
    kind = format_of(file.path)
    if isinstance(file.columns, Dialogues):
        for dialogue in read_dialogues(file.path, file.columns):
            turns = (turn for side in dialogue.sides for turn in side)
            yield from (Piece(turn["content"], True, True) for turn in turns)
        return
    if file.columns:
        with naming(file.path):
            yield from _examples(file.path, file.columns)
        return
    if kind in (".arrow", ".zip", ".tar"):
        raise UserError(f"{file.path}: {kind} is not read; use text, JSON Lines or Parquet")
    stream = _whole(_record_texts(file)) if kind in RECORD_FORMATS else _text_stream(file)
    text, first = "", True
    with naming(file.path):
        for addition, last in stream:
            text, start = text + addition, 0
            while len(text) - start > PIECE_LENGTH:
                # Tokens do not span the gap before a word, so a cut there changes none of them.
                gap = _LAST_WORD_GAP.match(text, start + PIECE_LENGTH // 2, start + PIECE_LENGTH)
                cut = gap.end() if gap else start + PIECE_LENGTH
                yield Piece(text[start:cut], first, False)
                start, first = cut, False
            text = text[start:]
            if last:
                if text.strip() or not first:
                    yield Piece(text, first, True)
                text, first = "", True


def token_array(file: File, vocab_size: int) -> np.ndarray:
    """A memory map of the ids: [tokens], or [documents, tokens]."""
    path, dtype = file.path, np.dtype(file.options.token_dtype or "uint16")
    if path.suffix.lower() in DECOMPRESSORS:
        raise UserError(f"{path}: decompress token arrays first")
    with naming(path):
        local = local_file(path)
        if format_of(path) == ".npy":
            try:
                array: np.ndarray = np.lib.format.open_memmap(local, mode="r")
            except ValueError as error:
                raise UserError(f"{path}: not a plain NumPy array of ids: {error}") from None
            if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
                found = f"{array.dtype} of shape {array.shape}"
                raise UserError(f"{path}: expected integers in 1 or 2 dimensions, not {found}")
            return array
        if vocab_size > 1 << 16 and not file.options.token_dtype:
            raise UserError(f"{path}: uint16 cannot hold this tokenizer's ids; set token_dtype")
        size = path.stat().st_size
        if size % dtype.itemsize:
            raise UserError(f"{path}: {size} bytes are no array of {dtype}; set token_dtype")
        array = np.memmap(local, dtype, "r") if size else np.zeros(0, dtype)
    if len(array) >= 16 and not array[1:4096:2].any():
        raise UserError(f"{path}: every second id is 0, so they are not {dtype}; set token_dtype")
    return array


def _whole(texts: Iterator[str]) -> Iterator[tuple[str, bool]]:
    return ((text, True) for text in texts)


def _text_stream(file: File) -> Iterator[tuple[str, bool]]:
    """Stretches of text, each with whether it ends a document."""
    separator, held, line = file.options.separator, "", 1
    with open_text(file.path) as text:
        while block := text.read(PIECE_LENGTH):
            check_utf8(block, file.path, line)
            line += block.count("\n")
            if separator:
                *documents, block = (held + block).split(separator)
                yield from _whole(iter(documents))
                # The block may end in the first part of a separator.
                block, held = block[: -len(separator)], block[-len(separator) :]
            yield block, False
    yield held, True


def _record_texts(file: File) -> Iterator[str]:
    field = file.options.text_field
    return (checked_text(text, field, place) for place, (text,) in records(file.path, [field]))


def _examples(path: Path, columns: Columns) -> Iterator[Piece]:
    """Two pieces for each record."""
    (first, second), empty = columns.fields, 0
    labels = {label.lower(): n for n, label in enumerate(columns.labels)}
    labels |= {label: n for n, label in enumerate(columns.labels)}
    for place, (text, answer) in records(path, columns.fields):
        texts, label = [checked_text(text, first, place)], None
        if not labels:
            texts.append(checked_text(answer, second, place))
        elif (label := labels.get(name := str(answer).strip(), labels.get(name.lower()))) is None:
            raise UserError(f"{place}: label {answer!r:.60} is not among objective.labels")
        if all(map(str.strip, texts)):
            yield Piece(texts[0], True, True)
            yield Piece("" if labels else texts[1], True, True, label)
        else:
            empty += 1
    if empty:
        log.warning("%s: left out %d records with an empty text", path, empty)
