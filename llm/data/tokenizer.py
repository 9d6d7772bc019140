"""SentencePiece models and `tokenizer.json` files behind one interface."""

import abc
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import sentencepiece
import tokenizers

from llm import hardware
from llm.errors import UserError
from llm.files import local_path, read_json

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_SPACE_MARK = "\u2581"


class Tokenizer(abc.ABC):
    file_name: Literal["tokenizer.model", "tokenizer.json"]
    content: bytes
    """The tokenizer's file."""
    ids: Sequence[int]
    """Every id that it has, in order. A `tokenizer.json` may leave gaps."""
    prefix: list[int]
    suffix: list[int]
    """The special tokens that the tokenizer itself puts around a text."""

    def __init__(self, eos_token: str | None) -> None:
        self.eos_token = eos_token
        self.eos_id = None if eos_token is None else self.id_of(eos_token)
        if eos_token is not None and self.eos_id is None:
            raise UserError(f"the tokenizer has no token {eos_token!r}; correct its eos_token")

    @abc.abstractmethod
    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """In parallel, and without `prefix` and `suffix`."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens give no text."""

    @abc.abstractmethod
    def id_of(self, token: str) -> int | None: ...

    def encode(self, text: str) -> list[int]:
        return self.prefix + self.encode_plain([text])[0] + self.suffix

    @property
    def vocab_size(self) -> int:
        return self.ids[-1] + 1

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.content + json.dumps(self.eos_token).encode()).hexdigest()


class SentencePiece(Tokenizer):
    file_name = "tokenizer.model"

    def __init__(self, content: bytes, eos_token: str | None = None) -> None:
        self.content = content
        self._model = model = sentencepiece.SentencePieceProcessor.from_proto(content)
        self.ids = range(model.vocab_size())
        self.prefix, self.suffix = [model.bos_id()] if model.bos_id() >= 0 else [], []
        # SentencePiece writes a space as U+2581, so a real U+2581 would come back as a space.
        # A lossless model spells it in bytes. Others keep the ids that their weights know.
        mark = [model.piece_to_id(f"<0x{byte:02X}>") for byte in _SPACE_MARK.encode()]
        lossless = model.is_byte(mark[0]) and model.normalize("a") == "a"
        self._mark = mark if lossless else None
        own = model.id_to_piece(model.eos_id()) if model.eos_id() >= 0 else None
        super().__init__(eos_token or own)

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        rows = self._model.encode(texts, num_threads=hardware.cores())
        for index, text in enumerate(texts):
            if self._mark and _SPACE_MARK in text:
                first, *others = self._model.encode(text.split(_SPACE_MARK))
                rows[index] = first + [token for part in others for token in self._mark + part]
        return rows

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))

    def id_of(self, token: str) -> int | None:
        found = self._model.piece_to_id(token)
        return found if self._model.id_to_piece(found) == token else None


class JsonTokenizer(Tokenizer):
    file_name = "tokenizer.json"

    def __init__(self, content: bytes, eos_token: str | None = None) -> None:
        self.content = content
        self._model = model = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        model.no_truncation()  # the file may ask for both, which would cut documents short
        model.no_padding()
        self.ids = sorted(set(model.get_vocab().values()))
        probe = model.encode("a")
        own = [index for index, origin in enumerate(probe.sequence_ids) if origin is not None]
        start, end = (own[0], own[-1] + 1) if own else (len(probe), len(probe))
        self.prefix, self.suffix = probe.ids[:start], probe.ids[end:]
        added = {token.content for token in model.get_added_tokens_decoder().values()}
        super().__init__(eos_token or next((t for t in _USUAL_END_TOKENS if t in added), None))

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        return [row.ids for row in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))

    def id_of(self, token: str) -> int | None:
        return self._model.token_to_id(token)


def load_tokenizer(source: str | Path, eos_token: str | None = None) -> Tokenizer:
    """From a SentencePiece model, a `tokenizer.json`, or a folder that holds one."""
    path = local_path(source)
    candidates = [path / JsonTokenizer.file_name, path / SentencePiece.file_name, path]
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        raise UserError(f"{source}: no tokenizer here; name a tokenizer.json or a .model file")
    settings = file.with_name("tokenizer_config.json")
    try:
        if eos_token is None and settings.is_file():
            named = read_json(settings).get("eos_token")
            eos_token = named["content"] if isinstance(named, dict) else named
        kind = JsonTokenizer if file.suffix.lower() == ".json" else SentencePiece
        return kind(file.read_bytes(), eos_token)
    except Exception as error:  # the tokenizers library raises the base class
        raise UserError(f"{file}: cannot be used as a tokenizer: {error}") from None
