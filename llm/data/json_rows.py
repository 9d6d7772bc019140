"""Reads JSON Lines and JSON arrays a record at a time."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from llm.data.text import (
    BOM,
    MAX_RECORD_LENGTH,
    check_utf8,
    open_text,
)
from llm.errors import UserError

_DECODER, _STRETCH = json.JSONDecoder(), 1 << 20
_SPACE = re.compile(r"\s*")


def json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row of JSON Lines, or of one JSON array, with the place to name in an error."""
    with open_text(path) as file:
        line = 1
        while (first := file.read(1)).isspace():
            line += first == "\n"
        if first == "[":
            yield from _Array(file, path, line)
            return
        while text := first + file.readline(MAX_RECORD_LENGTH + 1):
            if text := text.lstrip(BOM).rstrip():
                check_utf8(text, path, line)
                with _naming_json(path, line, text):
                    row = json.loads(text)
                yield f"{path}:{line}", row
            first, line = "", line + 1


@contextlib.contextmanager
def _naming_json(path: Path, line: int, text: str) -> Iterator[None]:
    """`text` starts on `line`."""
    if len(text) > MAX_RECORD_LENGTH:
        raise UserError(f"{path}:{line}: a record may have {MAX_RECORD_LENGTH:,} characters")
    try:
        yield
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg}, column {error.colno}"
        if text == "{":
            problem = "expected one object on each line, or one array of them"
        raise UserError(f"{path}:{line + error.lineno - 1}: {problem}") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}:{line}: JSON that cannot be read: {error}") from None


class _Array:
    """The items after an opening bracket. Only a stretch of the file is held at a time."""

    def __init__(self, file: IO[str], path: Path, line: int) -> None:
        self._file, self._path, self._line, self._text, self._at = file, path, line, "", 0

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self._peek() != "]":
            for number in itertools.count(1):
                yield f"{self._path}: item {number}", self._item()
                if self._peek() != ",":
                    break
                self._at += 1
        closed = self._peek() == "]"
        self._at += closed
        if not closed or self._peek():
            with _naming_json(self._path, self._line, self._text):
                message = "Extra data" if closed else "Expecting ',' or ']'"
                raise json.JSONDecodeError(message, self._text, self._at)

    def _item(self) -> Any:
        while True:
            self._peek()
            with _naming_json(self._path, self._line, self._text):
                try:
                    item, self._at = _DECODER.raw_decode(self._text, self._at)
                    return item
                except json.JSONDecodeError as error:
                    cut = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                    if not (cut and self._read_on()):
                        raise

    def _peek(self) -> str:
        """The next character that is no space."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def _read_on(self) -> bool:
        rest = self._text[self._at :]
        if more := self._file.read(max(_STRETCH, len(rest))):
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = rest + more, 0
            check_utf8(self._text, self._path, self._line)
        return bool(more)
