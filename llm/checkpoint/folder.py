"""One checkpoint: a folder with a manifest, a tokenizer and arrays.

Training writes its sharded state with Orbax. A conversion has only weights, which it streams into
one safetensors file.
"""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic

from llm.checkpoint.tensors import Source, Tensor, module_of, open_safetensors, write_safetensors
from llm.config import Config
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.files import read_json_object, write_json
from llm.model.config import ModelConfig
from llm.model.transformer import layout_of
from llm.model.weights import Params, flatten

FORMAT_VERSION = 1
MANIFEST = "ropewalk.json"
_WEIGHTS = "params.safetensors"


class Manifest(Config):
    format_version: int = FORMAT_VERSION
    arrays: Literal["orbax", "safetensors"]
    model: ModelConfig
    eos_token: str | None
    step: int = 0
    run: dict[str, Any] = pydantic.Field(default_factory=dict)
    """What training needs in order to check a resume."""


class Checkpoint(Source):
    def __init__(self, folder: Path) -> None:
        values = read_json_object(folder / MANIFEST)
        if (version := values.get("format_version")) != FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {version}, and this release reads {FORMAT_VERSION}; "
                "upgrade Ropewalk"
            )
        self.manifest = Manifest.parse(values, str(folder / MANIFEST))
        self.folder, self.model = folder, self.manifest.model

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(
            self.folder / "tokenizer", self.manifest.eos_token, self.model.vocab_size
        )

    def params(self, like: Params) -> Params:
        if self.manifest.arrays == "orbax":
            return _orbax().load(self.folder / "arrays", "params", like)
        return super().params(like)

    def optimizer(self, like: Any) -> Any:
        return _orbax().load(self.folder / "arrays", "optimizer", like)

    def tensors(self) -> dict[str, Tensor]:
        shapes = {name: weight.shape for name, weight in flatten(layout_of(self.model)).items()}
        if self.manifest.arrays == "safetensors":
            stored = open_safetensors(self.folder / _WEIGHTS)
            for name, shape in shapes.items():
                if name not in stored or stored[name].shape != shape or stored[name].dtype is None:
                    raise UserError(f"{self.folder / _WEIGHTS} has no {name} of shape {shape}")
            return {name: stored[name] for name in shapes}

        @functools.lru_cache(maxsize=1)  # each call of Orbax is slow, so take a layer at a time
        def module(wanted: str) -> Params:
            names = [name for name in shapes if module_of(name) == wanted]
            return self.params({name: np.empty(shapes[name], np.float32) for name in names})

        def read(name: str, index: tuple) -> np.ndarray:
            return module(module_of(name))[name][index]

        dtype = np.dtype(np.float32)
        return {name: Tensor(shapes[name], dtype, functools.partial(read, name)) for name in shapes}


def start_writing(
    folder: Path, model: ModelConfig, tokenizer: Tokenizer, trees: dict[str, Any], **details: Any
) -> Callable[[], None]:
    """Save a training state in the background. Call the result to finish."""
    folder.mkdir(parents=True, exist_ok=True)
    wait = _orbax().start_saving(folder / "arrays", trees)

    def finish() -> None:
        wait()
        _describe(folder, model, tokenizer, arrays="orbax", **details)

    return finish


def write_weights(
    folder: Path, model: ModelConfig, tokenizer: Tokenizer, tensors: Mapping[str, Tensor]
) -> None:
    write_safetensors(folder / _WEIGHTS, tensors)
    _describe(folder, model, tokenizer, arrays="safetensors")


def _describe(folder: Path, model: ModelConfig, tokenizer: Tokenizer, **details: Any) -> None:
    """The manifest is written last, and marks the folder as whole."""
    tokenizer.save(folder / "tokenizer")
    manifest = Manifest(model=model, eos_token=tokenizer.eos_token, **details)
    write_json(folder / MANIFEST, manifest.model_dump(mode="json"))


def _orbax() -> Any:
    from llm.checkpoint import arrays  # slow to import, and not needed for converted weights

    return arrays
