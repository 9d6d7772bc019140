"""SentencePiece models and `tokenizer.json` files behind one interface."""

import abc
import contextlib
import functools
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers

from llm import hardware, hub
from llm.errors import UserError
from llm.files import read_json_object, read_small, write_atomically

log = logging.getLogger(__name__)

FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")
COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
)
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
SPACE_MARK = "\u2581"


class Tokenizer(abc.ABC):
    file_name: str
    content: bytes
    """The tokenizer's file."""
    ids: Sequence[int]
    """Every id that it has, in order. A `tokenizer.json` may leave gaps."""
    prefix: list[int]
    suffix: list[int]
    """The special tokens that the tokenizer itself puts around a text."""
    companions: dict[str, bytes]
    """The files of `COMPANIONS` that came with it. They travel through checkpoints to exports."""

    def __init__(self, eos_token: str | None) -> None:
        self.eos_token, self.companions = eos_token, {}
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

    @abc.abstractmethod
    def token_of(self, token_id: int) -> str:
        """As the vocabulary spells it."""

    def spelling(self, token_id: int) -> str:
        """Its text, or its name if it is special or only part of a character."""
        text = self.decode([token_id])
        return text if text and "\ufffd" not in text else self.token_of(token_id)

    def encode(self, text: str) -> list[int]:
        return self.prefix + self.encode_plain([text])[0] + self.suffix

    def encode_marked(self, text: str) -> list[int]:
        """Text that spells its own special tokens, as a chat template's does."""
        return self.encode_plain([text])[0]

    @property
    def ending(self) -> list[int]:
        """What closes a document, or the input of an encoder."""
        return self.suffix if self.eos_id is None else [self.eos_id]

    @property
    def frame(self) -> list[int]:
        return self.prefix + self.ending

    @property
    def mask_token(self) -> str | None:
        return next(
            (token for token in ("[MASK]", "<mask>") if self.id_of(token) is not None), None
        )

    @property
    def stop_ids(self) -> list[int]:
        """Those of the checkpoint's generation settings, and the end token."""
        settings = self.settings("generation_config.json") or self.settings("config.json")
        named = settings.get("eos_token_id")
        ids = [*(named if isinstance(named, list) else [named]), *self.ending[-1:]]
        return list(
            dict.fromkeys(n for n in ids if isinstance(n, int) and 0 <= n < self.vocab_size)
        )

    def settings(self, name: str) -> dict[str, Any]:
        return json.loads(self.companions.get(name, "{}"))

    @contextlib.contextmanager
    def editing(self, name: str) -> Iterator[dict[str, Any]]:
        yield (settings := self.settings(name))
        self.companions[name] = json.dumps(settings).encode()

    @property
    def files(self) -> dict[str, bytes]:
        return self.companions | ({self.file_name: self.content} if self.content else {})

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            write_atomically(folder / name, content)

    @property
    def vocab_size(self) -> int:
        return self.ids[-1] + 1

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(
            self.content + json.dumps([self.frame, self.vocab_size]).encode()
        ).hexdigest()


class SentencePiece(Tokenizer):
    file_name = "tokenizer.model"

    def __init__(self, content: bytes, eos_token: str | None = None) -> None:
        self.content = content
        self._model = model = sentencepiece.SentencePieceProcessor.from_proto(content)
        self.ids = range(model.vocab_size())
        self.prefix, self.suffix = [model.bos_id()] if model.bos_id() >= 0 else [], []
        # SentencePiece writes a space as U+2581, so a real U+2581 would come back as a space.
        # A lossless model spells it in bytes. Others keep the ids that their weights know.
        mark = [model.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        lossless = model.is_byte(mark[0]) and model.normalize("a") == "a"
        self._mark = mark if lossless else None
        own = model.id_to_piece(model.eos_id()) if model.eos_id() >= 0 else None
        super().__init__(eos_token or own)

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        rows = self._model.encode(texts, num_threads=hardware.cores())
        for index, text in enumerate(texts):
            if self._mark and SPACE_MARK in text:
                first, *others = self._model.encode(text.split(SPACE_MARK))
                rows[index] = first + [token for part in others for token in self._mark + part]
        return rows

    def encode_marked(self, text: str) -> list[int]:
        marks = self._controls
        parts = re.split(f"({'|'.join(map(re.escape, marks)) or '(?!)'})", text)
        rows = ([marks[part]] if part in marks else self.encode_plain([part])[0] for part in parts)
        return [token for row in rows for token in row]

    @functools.cached_property
    def _controls(self) -> dict[str, int]:
        return {self.token_of(n): n for n in self.ids if self._model.is_control(n)}

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))

    def id_of(self, token: str) -> int | None:
        found = self._model.piece_to_id(token)
        return found if self._model.id_to_piece(found) == token else None

    def token_of(self, token_id: int) -> str:
        return self._model.id_to_piece(token_id)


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

    def token_of(self, token_id: int) -> str:
        return str(self._model.id_to_token(token_id))


class IdsOnly(Tokenizer):
    """Stands in where a model came without a tokenizer. Ids pass, and text is refused."""

    def __init__(self, size: int) -> None:
        self.content, self.ids, self.prefix, self.suffix = b"", range(size), [], []
        super().__init__(None)

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        raise UserError(f"this model came without {' or '.join(FILES[:2])}, so it takes only ids")

    def decode(self, ids: Sequence[int]) -> str:
        return ""

    def id_of(self, token: str) -> int | None:
        return None

    def token_of(self, token_id: int) -> str:
        return str(token_id)


def utf8(text: str) -> str:
    """A command's argument may hold bytes that no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"the prompt {text!r:.60} is not UTF-8 text") from None
    return text


def load_tokenizer(
    source: str | Path, eos_token: str | None = None, model_size: int = 0
) -> Tokenizer:
    """From a SentencePiece model, a `tokenizer.json`, or a folder or Hub model that holds one.

    A model's own folder, whose vocabulary has `model_size`, need not hold any.
    """
    path = hub.fetch(source, FILES + COMPANIONS)
    file = next((each for each in [*map(path.joinpath, FILES), path] if each.is_file()), None)
    if not (file or model_size):
        raise UserError(f"{source}: no tokenizer here; it needs a tokenizer.json or a .model file")
    folder = path.parent if file == path else path
    beside = [folder / name for name in COMPANIONS] if not file or file.name in FILES else []
    beside = [each for each in beside if each.is_file()]
    settings = {each.name: read_json_object(each) for each in beside if each.suffix == ".json"}
    if file:
        tokenizer = _read(file, eos_token, settings.get("tokenizer_config.json", {}))
    else:
        log.warning("%s has no %s, so the model takes ids and no text", source, FILES[0])
        tokenizer = IdsOnly(model_size)
    tokenizer.companions = {each.name: read_small(each) for each in beside}
    return tokenizer


def _read(file: Path, eos_token: str | None, settings: dict[str, Any]) -> Tokenizer:
    content = read_small(file)
    try:
        named = eos_token or settings.get("eos_token")
        eos_token = named["content"] if isinstance(named, dict) else named
        if file.suffix.lower() == ".json":
            return JsonTokenizer(content, eos_token)
        tokenizer = SentencePiece(content, eos_token)
        added = max(map(int, settings.get("added_tokens_decoder", [0]) or [0]))
        if added >= tokenizer.vocab_size or settings.get("extra_ids"):
            raise ValueError("tokenizer_config.json adds tokens to it; save it as a tokenizer.json")
        if settings.get("add_bos_token") is False:
            tokenizer.prefix = []
        return tokenizer
    except Exception as error:  # the tokenizers library raises the base class
        raise UserError(f"{file}: cannot be used as a tokenizer: {error}") from None
