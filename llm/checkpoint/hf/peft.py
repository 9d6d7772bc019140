"""Writes a run's adapters as a folder that PEFT loads."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from llm.checkpoint.hf import mapping
from llm.checkpoint.hf.exporting import with_tokenizer
from llm.checkpoint.tensors import Tensor, write_safetensors
from llm.data.tokenizer import Tokenizer
from llm.files import write_json
from llm.model.config import ModelConfig
from llm.model.lora import Adapter

_TASKS = {"decoder": "CAUSAL_LM", "encoder_decoder": "SEQ_2_SEQ_LM"}


def write(
    adapter: Adapter,
    folder: Path,
    model: ModelConfig,
    tokenizer: Tokenizer,
    trained: Mapping[str, Tensor],
) -> None:
    model, family = with_tokenizer(folder, model, tokenizer)
    links = list(mapping.links(family, model))
    tensors = mapping.exported([link for link in links if link.parts[0] in trained], trained)
    whole = sorted({name.rpartition(".")[0] for name in tensors})
    ranks, inputs_first = {}, False
    for link in sorted(links, key=lambda link: link.parts[0]):
        stems = [part.removesuffix("kernel") for part in link.parts]
        if adapted := [n for n, stem in enumerate(stems) if f"{stem}lora_a" in trained]:
            module, first = link.name.removesuffix(".weight"), trained[f"{stems[adapted[0]]}lora_a"]
            inputs = "".join(link.sizes)[1 : len(first.shape)]
            inputs_first, rank = link.groups[0] == inputs, len(adapted) * adapter.rank
            shapes = (rank, link.shape[not inputs_first]), (link.shape[inputs_first], rank)
            for side, shape in zip("AB", shapes, strict=True):
                read = functools.partial(_factor, side, link, adapted, trained, inputs_first)
                tensors[f"{module}.lora_{side}.weight"] = Tensor(shape, first.dtype, read)
            ranks[module] = rank
    tensors = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    fused = {re.escape(module): rank for module, rank in ranks.items() if rank != adapter.rank}
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.head in ("classes", "score") else _TASKS.get(model.type),
        "base_model_name_or_path": adapter.base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "rank_pattern": fused,
        "alpha_pattern": {module: rank * adapter.scale for module, rank in fused.items()},
        "target_modules": list(ranks),
        "modules_to_save": whole or None,
        "fan_in_fan_out": inputs_first,
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)


def _factor(
    side: str,
    link: mapping.Link,
    adapted: list[int],
    trained: Mapping[str, Tensor],
    inputs_first: bool,
    index: tuple,
) -> np.ndarray:
    """Where they fuse several of our matrices, each adapter takes its own part of the rank."""
    names = [link.parts[n].removesuffix("kernel") + f"lora_{side.lower()}" for n in adapted]
    parts = [trained[name].read(()) for name in names]
    if side == "A":
        return np.hstack([a.reshape(-1, a.shape[-1]) for a in parts]).T[index]
    blocks = np.zeros(
        (len(parts), len(parts[0]), len(link.parts), *parts[0].shape[1:]), parts[0].dtype
    )
    for block, n, b in zip(blocks, adapted, parts, strict=True):
        block[:, n] = b
    ours, theirs = "*" + "".join(link.sizes)[1 - parts[0].ndim :], link.groups[inputs_first]
    order = [2 + ours.index(letter) for letter in (theirs if "*" in theirs else "*" + theirs)]
    return blocks.transpose(*order, 0, 1).reshape(link.shape[inputs_first], -1)[index]
