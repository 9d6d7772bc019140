"""The token store: documents tokenized once, and read through memory maps.

A store is a folder. `index.json` holds the format version and the sizes. `tokens-N.bin` are the
shards of one little-endian stream of ids. `starts.bin` holds the int64 index in that stream at
which each document starts.
"""

import contextlib
import hashlib
import json
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llm import buckets
from llm.cluster import hosts
from llm.data import chat
from llm.data.dialogues import Dialogues
from llm.data.encoding import Chunk
from llm.data.readers import File
from llm.data.teamwork import encode_together
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import (
    cache_folder,
    make_folder,
    read_json,
    remove_folder,
    stamp,
    write_json,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SHARD_TOKENS = 1 << 30
_KEY_LENGTH = 24
STORE_NAME = "[0-9a-f]" * _KEY_LENGTH
"""As a glob. Its lock adds `.lock`."""


class TokenStore:
    def __init__(self, folder: Path) -> None:
        index = read_json(folder / "index.json")
        if index["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a later release; upgrade Ropewalk")
        self.folder, folder = folder, buckets.local_copy(folder, ["*.bin"])
        self.digest: str = index["digest"]
        """Of the tokens and the documents' bounds, whatever files they came from."""
        self.tokens: int = index["tokens"]
        self._shard_tokens: int = index["shard_tokens"]
        # Mapped at once, so that a rebuild by another job cannot change what this one reads.
        self.starts = np.asarray(
            np.memmap(folder / "starts.bin", "<i8", "r", shape=index["documents"])
        )
        self._shards = [
            np.asarray(np.memmap(_shard_file(folder, n), index["dtype"], "r", shape=size))
            for n, start in enumerate(range(0, self.tokens, self._shard_tokens))
            for size in [min(self._shard_tokens, self.tokens - start)]
        ]

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids at some indices of the stream, and whether each is a document's first."""
        shards, offsets = np.divmod(indices, self._shard_tokens)
        ids = np.empty(len(indices), np.int32)
        for shard in np.unique(shards):
            ids[shards == shard] = self._shards[shard][offsets[shards == shard]]
        return ids, self.starts[np.searchsorted(self.starts, indices, "right") - 1] == indices

    def document(self, number: int) -> list[int]:
        start, end = [*self.starts[number : number + 2], self.tokens][:2]
        shard, offset = divmod(int(start), self._shard_tokens)
        if offset + end - start <= self._shard_tokens:
            return self._shards[shard][offset : offset + end - start].tolist()
        return self.read(np.arange(start, end))[0].tolist()

    def document_lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=self.tokens)


def open_store(files: Sequence[File], tokenizer: Tokenizer, root: Path | None = None) -> TokenStore:
    """The store of these files, built first if it is missing, damaged or out of date.

    Every process of a job calls this, with a `root` that they share.
    """
    root = root or cache_folder("stores")
    spelling = chat.fingerprint(tokenizer) if isinstance(files[0].columns, Dialogues) else []
    name, inputs = hosts.from_first(
        lambda: (
            cache_key(files, tokenizer.fingerprint, *spelling),
            cache_key(files, stamps(files)),
        )
    )
    folder = root / name
    with contextlib.ExitStack() as stack:
        if hosts.is_first():
            make_folder(root)
            with hosts.watched("waiting for another job's tokens", math.inf):
                stack.enter_context(buckets.locked(folder.with_suffix(".lock"), wait=True))
        if not hosts.from_first(lambda: _is_current(folder, inputs)):
            _build(folder, files, tokenizer, inputs)
        store = TokenStore(folder)
        hosts.barrier()
        return store


def _is_current(folder: Path, inputs: str) -> bool:
    """Nothing is fetched here, so that a host's full disk never counts against a shared store."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
        index = read_json(folder / "index.json")
        expected = 8 * index["documents"] + np.dtype(index["dtype"]).itemsize * index["tokens"]
        size = sum(file.stat().st_size for file in folder.glob("*.bin"))
        return index["inputs"] == inputs and size == expected
    return False


def _build(folder: Path, files: Sequence[File], tokenizer: Tokenizer, inputs: str) -> None:
    """The index comes last, and marks the store as whole."""
    parts = folder / "parts"

    def clear() -> None:
        (folder / "index.json").unlink(missing_ok=True)
        remove_folder(folder)
        make_folder(parts)

    log.info("tokenizing %s", _describe(files))
    hosts.from_first(clear)
    try:
        chunks = encode_together(files, tokenizer, parts)
        if hosts.is_first():
            index = _write(folder, chunks, tokenizer.vocab_size)
            if index["tokens"] == index["documents"]:  # a document's first token is no target
                raise UserError(f"{_describe(files)}: there is no text to learn from")
            remove_folder(parts)
            write_json(folder / "index.json", index | {"inputs": inputs})
    except BaseException:
        if hosts.is_first():
            remove_folder(folder)
        raise
    hosts.barrier()


def cache_key(files: Sequence[File], *details: Any) -> str:
    named = [(str(file.path.absolute()), dict(file.options), file.columns) for file in files]
    return hashlib.sha256(json.dumps([named, details]).encode()).hexdigest()[:_KEY_LENGTH]


def stamps(files: Sequence[File]) -> list[Any]:
    return [stamp(file.path) for file in files]


def _write(folder: Path, chunks: Iterable[Chunk], vocab_size: int) -> dict[str, Any]:
    dtype = "<u2" if vocab_size <= 1 << 16 else "<u4"
    ids_digest, starts_digest = hashlib.sha256(), hashlib.sha256()
    tokens = documents = 0
    with (folder / "starts.bin").open("wb") as starts_file, contextlib.ExitStack() as open_shard:
        for chunk in chunks:
            ids, starts = chunk.ids.astype(dtype), (chunk.starts + tokens).astype("<i8")
            ids_digest.update(ids)
            starts_digest.update(starts)
            starts_file.write(starts.tobytes())
            documents += len(starts)
            while len(ids):
                shard, used = divmod(tokens, SHARD_TOKENS)
                part, ids = np.split(ids, [SHARD_TOKENS - used])
                if not used:
                    open_shard.close()
                    file = open_shard.enter_context(_shard_file(folder, shard).open("wb"))
                file.write(part.tobytes())
                tokens += len(part)
    return {
        "format_version": FORMAT_VERSION,
        "dtype": dtype,
        "shard_tokens": SHARD_TOKENS,
        "tokens": tokens,
        "documents": documents,
        "digest": hashlib.sha256(ids_digest.digest() + starts_digest.digest()).hexdigest(),
    }


def _shard_file(folder: Path, number: int) -> Path:
    return folder / f"tokens-{number:05}.bin"


def _describe(files: Sequence[File]) -> str:
    return str(files[0].path) + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
