"""File formats: compressed text, and records in JSON, CSV, TSV and Parquet."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from llm.errors import UserError

MAX_JSON_LENGTH = 1 << 28  # characters in one line of JSON Lines, or in one JSON array
RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')

type Record = tuple[str, dict[str, Any]]
"""The place to name in an error, and the values by their fields."""

DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: _arrow().input_stream(file, compression="zstd"),
}


def records(path: Path, fields: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    """The values of some fields, which are found in any letter case."""
    for place, row in whole_records(path, fields):
        yield place, [row[field_name(list(row), field, place)] for field in fields]


def whole_records(path: Path, fields: Sequence[str] = ()) -> Iterator[Record]:
    """With at least `fields`, if the file has them, or else all. A `.txt` file is taken for TSV."""
    kind = format_of(path)
    if kind == ".parquet":
        yield from _parquet_records(path, fields)
    elif kind in (".csv", ".tsv", ".txt"):
        yield from _table_records(path, fields)
    elif kind in RECORD_FORMATS:
        for place, row in _json_rows(path):
            if not isinstance(row, dict):
                example = fields[0] if fields else "prompt"
                raise UserError(f'{place}: expected an object such as {{"{example}": "..."}}')
            yield place, row
    else:
        raise UserError(f"{path}: records are read from {', '.join(RECORD_FORMATS)} files")


def checked_text(value: Any, field: str, place: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else f"{value!r:.60}"
        raise UserError(f"{place}: {field!r} must be a string, not {found}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: {field!r} holds half of a surrogate pair") from None
    return value


def format_of(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in DECOMPRESSORS else name).suffix


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path}: cannot be read: {error}") from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Bytes that are not UTF-8 come through as surrogates, so that their line can be named."""
    with path.open("rb") as file:
        raw = DECOMPRESSORS.get(path.suffix.lower(), lambda file: file)(file)
        with io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape") as text:
            yield text


def check_utf8(text: str, path: Path, line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UserError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8") from None


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row of JSON Lines, or of one JSON array, with the place to name in an error."""

    def parse(text: str, line: int) -> Any:
        if len(text) > MAX_JSON_LENGTH:
            raise UserError(f"{path}:{line}: a JSON value may have {MAX_JSON_LENGTH:,} characters")
        check_utf8(text, path, line)
        try:
            return json.loads(text.rstrip())
        except json.JSONDecodeError as error:
            place = f"{path}:{line + error.lineno - 1}"
            raise UserError(f"{place}: not valid JSON: {error.msg}, column {error.colno}") from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}:{line}: JSON that cannot be read: {error}") from None

    with open_text(path) as file:
        lines = enumerate(iter(lambda: file.readline(MAX_JSON_LENGTH + 1), ""), 1)
        for index, (line, text) in enumerate(pair for pair in lines if not pair[1].isspace()):
            if index == 0 and text.lstrip().startswith("["):
                rows = parse(text + file.read(MAX_JSON_LENGTH), line)
                yield from ((f"{path}: item {n}", row) for n, row in enumerate(rows, 1))
            else:
                yield f"{path}:{line}", parse(text, line)


def _table_records(path: Path, fields: Sequence[str]) -> Iterator[Record]:
    """CSV has a header. TSV without one has just the fields."""
    csv.field_size_limit(MAX_JSON_LENGTH)
    with open_text(path) as file:
        numbered = itertools.dropwhile(lambda pair: pair[1].isspace(), enumerate(file, 1))
        start, first = next(numbered, (0, ""))
        check_utf8(first, path, start)
        is_csv = format_of(path) == ".csv"
        # Most TSV has no quoting, and its sentences may well begin with a quotation mark.
        quoted = is_csv or all(map(_QUOTED.fullmatch, first.strip().split("\t")))
        dialect: dict[str, Any] = {
            "delimiter": max(",;\t", key=first.count) if is_csv else "\t",
            "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            "strict": True,
        }
        rows = csv.reader(itertools.chain([first], file), **dialect)
        names: list[str] = []
        try:
            for row in rows:
                line = start + rows.line_num - 1
                check_utf8("".join(row), path, line)
                if not "".join(row).strip():
                    continue
                if not names:
                    cells = [cell.strip().lower() for cell in row]
                    header = is_csv or not fields or fields[0].lower() in cells
                    names = row if header else list(fields)
                    found = [field_name(names, field, f"{path}:{line}") for field in fields]
                    wanted = {name: names.index(name) for name in found or names}
                    if header:
                        continue
                if len(fields) > 1 and [cell.lower() for cell in row] == list(fields):
                    raise UserError(
                        f"{path}:{line}: a header must be the first line, and the only one"
                    )
                if len(row) < len(names) or "".join(row[len(names) :]).strip():
                    raise UserError(
                        f"{path}:{line}: expected {len(names)} columns ({', '.join(names):.80}), "
                        f"not {len(row)}; a first line can name the columns"
                    )
                row = row if quoted else list(map(_unescaped, row))
                yield f"{path}:{line}", {name: row[n] for name, n in wanted.items()}
        except csv.Error as error:
            raise UserError(f"{path}:{start + rows.line_num - 1}: not valid CSV: {error}") from None


def _unescaped(cell: str) -> str:
    """Doubled quotation marks inside a quoted cell can only be a spreadsheet's escapes."""
    return cell[1:-1].replace('""', '"') if '""' in cell and _QUOTED.fullmatch(cell) else cell


def _parquet_records(path: Path, fields: Sequence[str]) -> Iterator[Record]:
    arrow = _arrow()
    try:
        with (
            path.open("rb") as file,
            arrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table,
        ):
            names = [field_name(table.schema_arrow.names, field, str(path)) for field in fields]
            batches = table.iter_batches(batch_size=256, columns=names or None, use_threads=False)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield f"{path}: row {number}", row
    except (arrow.ArrowException, UnicodeDecodeError) as error:
        raise OSError(error) from error


def _arrow() -> Any:
    """Imported late: it starts a thread, and `hardware.start` must come before any."""
    import pyarrow.parquet

    return pyarrow


def field_name(names: list[str], wanted: str, place: str) -> str:
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().lower() == wanted.lower()]
    if len(alike) != 1:
        raise UserError(
            f"{place}: no field {wanted!r} among {names[:20]}; rename it, or set its name"
        )
    return alike[0]
