"""Opens any kind of MODEL."""

import os

from llm import hub
from llm.checkpoint.folder import MANIFEST, Checkpoint
from llm.checkpoint.hf.importing import HfModel, read_config
from llm.checkpoint.series import survey
from llm.checkpoint.tensors import Source
from llm.data.tokenizer import COMPANIONS, FILES, Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.files import location
from llm.model.config import ModelConfig


def open_source(source: str | os.PathLike[str]) -> Source:
    """A run folder's latest checkpoint, a checkpoint, a Hugging Face folder or a Hub model."""
    if checkpoint := own_checkpoint(source):
        return checkpoint
    architecture(source)  # refuse before a long download
    weights = ["model*.safetensors", "model.safetensors.index.json"]
    return HfModel(hub.fetch(source, [*FILES, *COMPANIONS, *weights]))


def open_unquantized(source: str | os.PathLike[str]) -> Source:
    if kind := (opened := open_source(source)).quantization:
        raise UserError(f"{source} is quantized to {kind}; take the model that it was made from")
    return opened


def architecture(source: str | os.PathLike[str]) -> ModelConfig:
    """Of any source, without its weights."""
    if checkpoint := own_checkpoint(source):
        return checkpoint.model
    if ((path := hub.fetch(source, ["config.json"])) / "config.json").is_file():
        return read_config(path)[1]
    problem = "holds no finished checkpoint" if path.is_dir() else "is not a folder"
    raise UserError(
        f"{source} {problem}; name a run folder, a checkpoint, a Hugging Face folder, "
        "or a Hub model as owner/name"
    )


def tokenizer_of(source: str | os.PathLike[str]) -> Tokenizer:
    """Of any source, without its weights."""
    checkpoint = own_checkpoint(source)
    return checkpoint.tokenizer() if checkpoint else load_tokenizer(str(source))


def own_checkpoint(source: str | os.PathLike[str]) -> Checkpoint | None:
    if ((path := location(source)) / MANIFEST).is_file():
        return Checkpoint(path)
    found, damaged = survey(path)
    if damaged:
        raise UserError(f"{damaged[0]}. Name one of the run's other checkpoints")
    return found[-1] if found else None
