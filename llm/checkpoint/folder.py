"""One checkpoint: a folder with a manifest, a tokenizer and arrays."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from llm.checkpoint import arrays
from llm.config import Config
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.files import read_json, write_atomically, write_json
from llm.model.config import ModelConfig

FORMAT_VERSION = 1
MANIFEST = "ropewalk.json"


class Manifest(Config):
    format_version: int = FORMAT_VERSION
    model: ModelConfig
    tokenizer_file: Literal["tokenizer.model", "tokenizer.json"]
    eos_token: str | None
    step: int
    run: dict[str, Any]
    """What training needs in order to check a resume."""


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        values = read_json(folder / MANIFEST)
        version = values.get("format_version") if isinstance(values, dict) else None
        if version != FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {version}, and this release reads {FORMAT_VERSION}; "
                "upgrade Ropewalk"
            )
        self.folder = folder
        self.manifest = Manifest.parse(values, str(folder / MANIFEST))

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder / self.manifest.tokenizer_file, self.manifest.eos_token)

    def load(self, name: Literal["params", "optimizer"], like: Any) -> Any:
        return arrays.load(self.folder / "arrays", name, like)


def start_writing(
    folder: Path, model: ModelConfig, tokenizer: Tokenizer, trees: dict[str, Any], **details: Any
) -> Callable[[], None]:
    """Call the result to finish. The manifest is written last, and marks the folder as whole."""
    manifest = Manifest(
        model=model, tokenizer_file=tokenizer.file_name, eos_token=tokenizer.eos_token, **details
    )
    write_atomically(folder / tokenizer.file_name, tokenizer.content)
    wait = arrays.start_saving(folder / "arrays", trees)

    def finish() -> None:
        wait()
        write_json(folder / MANIFEST, manifest.model_dump(mode="json"))

    return finish
