"""Reads a Hugging Face folder. Nothing in it is ever unpickled or run."""

import re
from pathlib import Path

import numpy as np

from llm.checkpoint.hf import mapping
from llm.checkpoint.hf.families import FAMILIES
from llm.checkpoint.hf.family import Family
from llm.checkpoint.tensors import Source, Tensor, describe, open_safetensors
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.files import read_json_object
from llm.model.config import ModelConfig


def read_config(folder: Path) -> tuple[Family, ModelConfig]:
    path = folder / "config.json"
    config = read_json_object(path)
    if quantized := config.get("quantization_config"):
        method = quantized.get("quant_method", "") if isinstance(quantized, dict) else ""
        raise UserError(
            f"{path}: the weights are quantized ({method!s:.80}); use the unquantized model"
        )
    if (name := str(config.get("model_type"))) not in FAMILIES:
        raise UserError(
            f"{path}: the family {name:.80} is not supported; these are: {', '.join(FAMILIES)}"
        )
    try:
        return FAMILIES[name], FAMILIES[name].read(config)
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    except (TypeError, KeyError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{path}: a setting is missing or of the wrong kind: {error!r}") from None


class HfModel(Source):
    def __init__(self, folder: Path) -> None:
        family, model = read_config(folder)
        stored = _stored_tensors(folder, family)
        self.folder, self.model = folder, _as_stored(family, model, stored)
        links = []
        for link in mapping.links(family, self.model):
            if (tensor := stored.get(link.name)) is None:
                raise UserError(f"{folder}: the tensor {link.name} is missing")
            if tensor.dtype in (None, np.int32):
                raise UserError(
                    f"{folder}: {link.name} is quantized, or not of 16 or 32-bit floats"
                )
            if tensor.shape != link.shape:
                raise UserError(
                    f"{folder}: {link.name} has shape {tensor.shape}, but config.json "
                    f"implies {link.shape}"
                )
            links.append(link)
        left = stored.keys() - {link.name for link in links}
        if left := {name for name in left if not re.fullmatch(family.unused, name)}:
            raise UserError(f"{folder}: config.json has no place for the tensor {describe(left)}")
        self._tensors = mapping.imported(links, stored)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder, model_size=self.model.vocab_size)

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors


def _stored_tensors(folder: Path, family: Family) -> dict[str, Tensor]:
    names, index = ["model.safetensors"], folder / "model.safetensors.index.json"
    if not (folder / names[0]).exists():
        if not index.exists():
            raise UserError(
                f"{folder} has no model.safetensors. Pickled weights (pytorch_model.bin) can run "
                "code, so they are never read; save the model as safetensors"
            )
        shards = read_json_object(index).get("weight_map")
        names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
        if outside := [name for name in names if Path(name).name != name]:
            raise UserError(f"{index} names {outside[0]}, which is not in its folder")
    stored: dict[str, Tensor] = {}
    for file in names:
        for name, tensor in open_safetensors(folder / file).items():
            for old, new in family.aliases.items():
                name = re.sub(old, new, name)
            if stored.setdefault(name, tensor) is not tensor:
                raise UserError(f"{folder} holds {name} twice")
    return stored


def _as_stored(family: Family, model: ModelConfig, stored: dict[str, Tensor]) -> ModelConfig:
    """Settle what only the tensors tell. A mere copy of a tied embedding is dropped."""
    names = {row.ours: row.theirs for row in family.rows}
    if "pooler" in names and f"{names['pooler']}.weight" in stored:
        model = model.replace(pooler=True)
    table, head = (stored.get(names[ours]) for ours in ("embedding", "unembedding"))
    if (
        model.tie_embeddings
        and table
        and head
        and table.dtype is not None
        and head.dtype is not None
    ):
        if not np.array_equal(table.read(()), head.read(())):
            return model.replace(tie_embeddings=False)  # as transformers does
        del stored[names["unembedding"]]
    return model
