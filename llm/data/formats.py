"""Records in JSON, CSV, TSV and Parquet."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llm.data.json_rows import json_rows
from llm.data.text import BOM, MAX_RECORD_LENGTH, check_utf8, format_of, open_text
from llm.errors import UserError

RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')

type Record = tuple[str, dict[str, Any]]
"""The place to name in an error, and the values by their fields."""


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
        for place, row in json_rows(path):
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


def _table_records(path: Path, fields: Sequence[str]) -> Iterator[Record]:
    """CSV has a header. TSV without one has just the fields."""
    csv.field_size_limit(MAX_RECORD_LENGTH)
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
        line, header = start - 1, False
        try:
            for row in rows:
                line = start + rows.line_num - 1
                check_utf8("".join(row), path, line)
                if not "".join(row).strip():
                    continue
                if not names:
                    cells = [cell.strip().lower() for cell in row]
                    header = is_csv or not fields or any(f.lower() in cells for f in fields)
                    names = row if header else list(fields)
                    found = [field_name(names, field, f"{path}:{line}") for field in fields]
                    wanted = {name: names.index(name) for name in found or names}
                    if header:
                        continue
                if header and [row[0].lstrip(BOM).strip('"'), *row[1:]] == names:  # joined files
                    continue
                if len(fields) > 1 and [cell.lower() for cell in row] == list(fields):
                    raise UserError(
                        f"{path}:{line}: a header must be the first line, and the only one"
                    )
                if len(row) < len(names) or "".join(row[len(names) :]).strip():
                    raise UserError(
                        f"{path}:{line}: expected {len(names)} columns ({', '.join(names):.80}), "
                        f"not {len(row)}; a first line can name the columns, and "
                        "only CSV can hold a line end"
                    )
                row = row if quoted else list(map(_unescaped, row))
                yield f"{path}:{line}", {name: row[n] for name, n in wanted.items()}
        except csv.Error as error:
            raise UserError(f"{path}:{line + 1}: not valid CSV: {error}") from None


def _unescaped(cell: str) -> str:
    """Doubled quotation marks inside a quoted cell can only be a spreadsheet's escapes."""
    return cell[1:-1].replace('""', '"') if '""' in cell and _QUOTED.fullmatch(cell) else cell


def _parquet_records(path: Path, fields: Sequence[str]) -> Iterator[Record]:
    import pyarrow.parquet  # late: it starts a thread, and `hardware.start` must come before any

    try:
        with (
            path.open("rb") as file,
            pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table,
        ):
            names = [field_name(table.schema_arrow.names, field, str(path)) for field in fields]
            batches = table.iter_batches(batch_size=256, columns=names or None, use_threads=False)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield f"{path}: row {number}", row
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise OSError(error) from error


def field_name(names: list[str], wanted: str, place: str) -> str:
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().lower() == wanted.lower()]
    if len(alike) != 1:
        raise UserError(
            f"{place}: no field {wanted!r} among {names[:20]}; rename it, or set its name"
        )
    return alike[0]
