"""What describes a family of models: a table of config keys and a table of tensors.

Both tables are read forwards to import and backwards to export.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llm.model.config import ModelConfig

type Json = dict[str, Any]
REQUIRED: Any = object()

_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}


class Key(NamedTuple):
    """One of their config keys, as one of ours."""

    ours: str
    """A dotted path in `ModelConfig`."""
    default: Any = REQUIRED
    """What transformers assumes if the key is absent."""
    values: Mapping[Any, Any] | None = None
    """Their values and ours, if they differ. Export takes the first that fits."""


def activation(default: str) -> Key:
    return Key("activation", default, {default: _ACTIVATIONS[default]} | _ACTIVATIONS)


def decoder(name: str, tokens: str = "ForCausalLM") -> dict[str, str]:
    """The classes of a family that has reward models."""
    return {"tokens": name + tokens, "score": f"{name}ForSequenceClassification"}


class Row(NamedTuple):
    """One of their tensors or modules, as ours. `{}` stands for a layer and `{e}` for an expert."""

    theirs: str
    ours: str | tuple[str, ...]
    """Several, if they fuse them into one tensor."""
    arrangement: str | None = None
    """Their axes, each a group of our dimension letters, with `*` for the choice among fused
    tensors: "N*H D". By default a matrix has its outputs first and its inputs second."""
    only_if: Callable[[ModelConfig], bool] = lambda _: True


def layer_rows(theirs: str, ours: str, rows: list[Row]) -> list[Row]:
    """`rows`, below a prefix on each side."""
    return [
        row._replace(theirs=f"{theirs}.{row.theirs}", ours=tuple(f"{ours}.{n}" for n in names))
        for row in rows
        for names in [[row.ours] if isinstance(row.ours, str) else row.ours]
    ]


class Rule(NamedTuple):
    """For settings that do not correspond one to one."""

    read: Callable[[Json], Json]
    """From their config, with the keys' defaults filled in, to values by our dotted paths."""
    write: Callable[[ModelConfig], Json]


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    """Their `model_type`."""
    architectures: Mapping[str, str]
    """Their class for each of our heads."""
    keys: Mapping[str, Key]
    rows: list[Row]
    """Rows for parameters that a model does not have are passed over."""
    rules: tuple[Rule, ...] = ()
    fixed: Json = dataclasses.field(default_factory=dict)
    """Our settings that all members share."""
    assumed: Json = dataclasses.field(default_factory=dict)
    """Their settings that must have these values, if they are given."""
    unused: str = r"(?!)"
    """Matches the tensors that real files carry and that the model does not use."""
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Regular expressions and replacements that bring old tensor names up to date."""
    forced_tokenizer: str | None = None
    """The class that `AutoTokenizer` uses for this family, whatever the files say."""

    def but(self, **changes: Any) -> Family:
        return dataclasses.replace(self, **changes)

    def read(self, config: Json) -> ModelConfig:
        """Raises ValueError for a config that is not supported."""
        for name, value in self.assumed.items():
            if config.get(name) not in (None, value):
                raise ValueError(f"{name}: {config[name]!r:.80} is not supported, only {value!r}")
        config = {name: key.default for name, key in self.keys.items()} | config
        values = dict(self.fixed)
        for name, key in self.keys.items():
            if (value := config[name]) is REQUIRED:
                raise ValueError(f"{name} is missing")
            if key.values and value not in key.values:
                raise ValueError(f"{name}: {value!r:.80} is not supported, only {list(key.values)}")
            if value is not None:
                values.setdefault(key.ours, key.values[value] if key.values else value)
        for rule in self.rules:
            values |= rule.read(config)
        if (config.get("architectures") or [""])[0] == self.architectures.get("score"):
            if config.get("num_labels", len(config.get("id2label", "01"))) != 1:
                raise ValueError("a decoder that classifies is supported with one label only")
            values |= {"head": "score", "tie_embeddings": True, "logit_cap": None}
        nested: Json = {}
        for path, value in values.items():
            *parents, last = path.split(".")
            functools.reduce(lambda d, k: d.setdefault(k, {}), parents, nested)[last] = value
        return ModelConfig.parse(nested)

    def write(self, model: ModelConfig) -> Json:
        """Their config. Whether it says all that `model` does shows when it is read back."""
        architecture = self.architectures.get(model.head, next(iter(self.architectures.values())))
        config: Json = {"model_type": self.name, "architectures": [architecture]}
        values: Any = model.model_dump()
        for name, key in self.keys.items():
            value = functools.reduce(lambda d, k: (d or {}).get(k), key.ours.split("."), values)
            if key.values:
                value = next((k for k, ours in key.values.items() if ours == value), key.default)
            config[name] = value
        for rule in self.rules:
            config |= rule.write(model)
        return config | ({"id2label": {"0": "LABEL_0"}} if model.head == "score" else {})
