"""The `data` and `tokenizer` sections of a run file."""

import os
from typing import Annotated, Any, Self

import pydantic

from llm.config import Config, path_alone
from llm.data.finding import find
from llm.data.readers import Fields, File, ReadOptions
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.data.vocabulary import MIN_VOCAB_SIZE, train_tokenizer
from llm.errors import UserError

OneOrMany = pydantic.BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])
_PathAlone = pydantic.BeforeValidator(path_alone)
_Pattern = Annotated[str, pydantic.Field(min_length=1)]


class Source(ReadOptions):
    path: Annotated[tuple[_Pattern, ...], OneOrMany, pydantic.Field(min_length=1)]
    """Files, folders or globs."""
    weight: pydantic.PositiveFloat | None = None
    """Its share of the rows. Sources without weights are pooled."""


Sources = Annotated[tuple[Annotated[Source, _PathAlone], ...], OneOrMany]


class DataConfig(ReadOptions):
    """The reading options set here apply to every source that does not set its own."""

    train: Annotated[Sources, pydantic.Field(min_length=1)]
    valid: Sources = ()
    cache_dir: str | None = None
    """Where token stores go, in place of the cache."""

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give a weight to every training source, or to none")
        if any(source.weight for source in self.valid):
            raise ValueError("validation counts each token once, so its sources take no weight")
        return self

    def files(self, sources: tuple[Source, ...], columns: Fields = None) -> list[File]:
        """Each file once, however many patterns match it."""
        found: dict[Any, File] = {}
        for source in sources:
            names = ReadOptions.model_fields
            owners = {name: source if name in source.model_fields_set else self for name in names}
            options = ReadOptions(**{name: getattr(owner, name) for name, owner in owners.items()})
            for pattern in source.path:
                for path in find(pattern):
                    found.setdefault((path.resolve(), options), File(path, options, columns))
        return list(found.values())

    def mixture(self, columns: Fields = None) -> list[tuple[list[File], float]]:
        """Weighted groups of training files. Sources without weights are pooled."""
        if self.train[0].weight is None:
            return [(self.files(self.train, columns), 1.0)]
        return [(self.files((source,), columns), source.weight or 0.0) for source in self.train]


def files_at(paths: Any, text_field: str = "text") -> list[File]:
    """One or more files, folders or globs."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    data = DataConfig.parse({"train": list(map(str, paths)), "text_field": text_field})
    return data.files(data.train)


class TokenizerConfig(Config):
    """An existing tokenizer if `path` is given; otherwise one trained on the training text."""

    path: _Pattern | None = None
    """A SentencePiece model, a `tokenizer.json`, or a folder or Hub model that has one."""
    eos_token: str | None = None
    """In place of its own end token."""
    vocab_size: int | None = pydantic.Field(default=None, ge=MIN_VOCAB_SIZE, le=1 << 20)
    """Of a tokenizer that is trained on the data; by default 8,192."""

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.vocab_size if self.path else self.eos_token:
            raise ValueError("give either path (with eos_token, if needed) or vocab_size")
        return self

    @property
    def wanted_size(self) -> int:
        return self.vocab_size or 8192

    def build(self, files: list[File], special_tokens: tuple[str, ...] = ()) -> Tokenizer:
        if self.path:
            tokenizer = load_tokenizer(self.path, self.eos_token)
            for name in ("config.json", "generation_config.json"):  # they describe another model
                tokenizer.companions.pop(name, None)
            return tokenizer
        if arrays := [file.path for file in files if file.holds_tokens]:
            raise UserError(f"{arrays[0]} holds ids; set `tokenizer` to the one that made them")
        return train_tokenizer(files, self.wanted_size, special_tokens)


TokenizerOrPath = Annotated[TokenizerConfig, _PathAlone]
