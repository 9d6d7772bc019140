"""Finds the files that a run names, and reads their documents in bounded memory."""

import bz2
import contextlib
import glob
import gzip
import io
import itertools
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
import pydantic

from llm.config import Config
from llm.errors import UserError
from llm.files import local_path

PIECE_LENGTH = 1 << 16
MAX_JSON_LENGTH = 1 << 28  # characters in one line of JSON Lines, or in one JSON array

_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: _arrow().input_stream(str(path), compression="zstd"),
}
_LAST_WORD_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)


class ReadOptions(Config):
    separator: str | None = pydantic.Field(default=None, min_length=1, max_length=1024)
    """Splits text files into documents."""
    text_field: str = "text"
    """The key or column that holds the text, in any letter case."""
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] = "uint16"
    """The type of the ids in a `.bin` file."""


class File(NamedTuple):
    path: Path
    options: ReadOptions = ReadOptions()

    @property
    def holds_tokens(self) -> bool:
        return _format(self.path) in (".npy", ".bin")


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    first: bool
    last: bool


def find(pattern: str) -> list[Path]:
    """The files at a path, below a folder or matching a glob, sorted. Hidden ones are left out."""
    path = local_path(pattern)
    matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
    found = set()
    for match in matches:
        if os.path.isdir(match):
            found.update(glob.glob(os.path.join(glob.escape(match), "**"), recursive=True))
        found.add(match)
    files = sorted(Path(name) for name in found if not os.path.isdir(name))
    if not files:
        problem = "this folder has no files" if path.is_dir() else "no such file"
        raise UserError(f"{pattern}: {problem} (relative paths start at {Path.cwd()})")
    return files


def pieces(file: File) -> Iterator[Piece]:
    """The file's documents, in pieces of bounded length. Blank documents are left out."""
    kind = _format(file.path)
    if kind in (".csv", ".tsv", ".arrow", ".zip", ".tar"):
        raise UserError(f"{file.path}: {kind} is not read; use text, JSON Lines or Parquet")
    if kind == ".parquet":
        stream = _whole(_parquet_texts(file))
    elif kind in (".jsonl", ".ndjson", ".json"):
        stream = _whole(_json_texts(file))
    else:
        stream = _text_stream(file)
    text, first = "", True
    with _naming(file.path):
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


def token_array(file: File) -> np.ndarray:
    """A memory map of the ids: [tokens], or [documents, tokens]."""
    path, dtype = file.path, np.dtype(file.options.token_dtype)
    if path.suffix.lower() in _DECOMPRESSORS:
        raise UserError(f"{path}: decompress token arrays first")
    with _naming(path):
        if _format(path) == ".npy":
            try:
                array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
            except ValueError as error:
                raise UserError(f"{path}: not a plain NumPy array of ids: {error}") from None
            if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
                found = f"{array.dtype} of shape {array.shape}"
                raise UserError(f"{path}: expected integers in 1 or 2 dimensions, not {found}")
            return array
        size = path.stat().st_size
        if size % dtype.itemsize:
            raise UserError(f"{path}: {size} bytes are no array of {dtype}; set token_dtype")
        array = np.memmap(path, dtype, "r") if size else np.zeros(0, dtype)
    if len(array) >= 16 and not array[1:4096:2].any():
        raise UserError(f"{path}: every second id is 0, so they are not {dtype}; set token_dtype")
    return array


def _format(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _DECOMPRESSORS else name).suffix


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path}: cannot be read: {error}") from None


def _open_text(path: Path) -> IO[str]:
    """Bytes that are not UTF-8 come through as surrogates, so that their line can be named."""
    raw = _DECOMPRESSORS.get(path.suffix.lower(), lambda path: path.open("rb"))(path)
    return io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape")


def _check_utf8(text: str, path: Path, line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UserError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8") from None


def _whole(texts: Iterator[str]) -> Iterator[tuple[str, bool]]:
    return ((text, True) for text in texts)


def _text_stream(file: File) -> Iterator[tuple[str, bool]]:
    """Stretches of text, each with whether it ends a document."""
    separator, held, line = file.options.separator, "", 1
    with _open_text(file.path) as text:
        while block := text.read(PIECE_LENGTH):
            _check_utf8(block, file.path, line)
            line += block.count("\n")
            if separator:
                *documents, block = (held + block).split(separator)
                yield from _whole(iter(documents))
                # The block may end in the first part of a separator.
                block, held = block[: -len(separator)], block[-len(separator) :]
            yield block, False
    yield held, True


def _json_texts(file: File) -> Iterator[str]:
    for place, row in _json_rows(file.path):
        if not isinstance(row, dict):
            raise UserError(f'{place}: expected an object such as {{"text": "..."}}')
        field = _field(list(row), file.options.text_field, place)
        yield _checked_text(row[field], field, place)


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row of JSON Lines, or of one JSON array, with the place to name in an error."""

    def parse(text: str, line: int) -> Any:
        if len(text) > MAX_JSON_LENGTH:
            raise UserError(f"{path}:{line}: a JSON value may have {MAX_JSON_LENGTH:,} characters")
        _check_utf8(text, path, line)
        try:
            return json.loads(text.rstrip())
        except json.JSONDecodeError as error:
            place = f"{path}:{line + error.lineno - 1}"
            raise UserError(f"{place}: not valid JSON: {error.msg}, column {error.colno}") from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}:{line}: JSON that cannot be read: {error}") from None

    with _open_text(path) as file:
        lines = enumerate(iter(lambda: file.readline(MAX_JSON_LENGTH + 1), ""), 1)
        for index, (line, text) in enumerate(pair for pair in lines if not pair[1].isspace()):
            if index == 0 and text.lstrip().startswith("["):
                rows = parse(text + file.read(MAX_JSON_LENGTH), line)
                yield from ((f"{path}: item {n}", row) for n, row in enumerate(rows, 1))
            else:
                yield f"{path}:{line}", parse(text, line)


def _parquet_texts(file: File) -> Iterator[str]:
    arrow = _arrow()
    try:
        with arrow.parquet.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            field = _field(table.schema_arrow.names, file.options.text_field, str(file.path))
            batches = table.iter_batches(batch_size=256, columns=[field], use_threads=False)
            values = itertools.chain.from_iterable(batch[0].to_pylist() for batch in batches)
            for number, value in enumerate(values, 1):
                yield _checked_text(value, field, f"{file.path}: row {number}")
    except (arrow.ArrowException, UnicodeDecodeError) as error:
        raise OSError(error) from error


def _arrow() -> Any:
    """Imported late: it starts a thread, and `hardware.start` must come before any."""
    import pyarrow.parquet

    return pyarrow


def _field(names: list[str], wanted: str, place: str) -> str:
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().lower() == wanted.lower()]
    if len(alike) != 1:
        raise UserError(f"{place}: no field {wanted!r} among {names[:20]}; set text_field")
    return alike[0]


def _checked_text(value: Any, field: str, place: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else f"{value!r:.60}"
        raise UserError(f"{place}: {field!r} must be a string, not {found}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: {field!r} holds half of a surrogate pair") from None
    return value
