"""Opens text files, which may be compressed."""

import contextlib
import io
from collections.abc import Callable, Iterator
from compression import bz2, gzip, lzma, zlib, zstd
from pathlib import Path
from typing import IO, Any

from llm.errors import UserError

MAX_RECORD_LENGTH = 1 << 28  # characters in one record
BOM = "\ufeff"  # in the middle of files that were joined
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}


def format_of(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in DECOMPRESSORS else name).suffix


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"{path}: cannot be read: {error}") from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Bytes that are not UTF-8 come through as surrogates, so that their line can be named."""
    with path.open("rb") as file:
        raw = DECOMPRESSORS.get(path.suffix.lower(), lambda file: file)(file)
        with io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape") as text:
            yield text


def check_utf8(text: str, path: Path | str, line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UserError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8") from None
