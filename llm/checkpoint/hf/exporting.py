"""Writes a folder that transformers loads with no custom code."""

import math
from collections.abc import Mapping
from pathlib import Path

from llm.checkpoint.hf import mapping
from llm.checkpoint.hf.families import FAMILIES
from llm.checkpoint.hf.family import Family, Json
from llm.checkpoint.hf.tokenizer import token_ids, write_tokenizer
from llm.checkpoint.tensors import Tensor, write_safetensors
from llm.config import leaves
from llm.data.tokenizer import IdsOnly, Tokenizer
from llm.errors import UserError
from llm.files import write_json
from llm.model.config import ModelConfig
from llm.ops.rope import Rope

SHARD_BYTES = 5 * 10**9

# These change no prediction. Whether there is a pooler is told by the tensors.
_NEED_NOT_SURVIVE = ("dropout", "max_length", "pooler", "experts.balance_loss", "experts.z_loss")


def write(
    folder: Path, model: ModelConfig, tokenizer: Tokenizer, tensors: Mapping[str, Tensor]
) -> None:
    model, family = with_tokenizer(folder, model, tokenizer)
    ids, dtype = token_ids(tokenizer, model), str(tensors["embedding"].dtype)
    write_json(folder / "config.json", ids | family.write(model) | {"torch_dtype": dtype})
    _write_shards(folder, mapping.exported(list(mapping.links(family, model)), tensors))


def with_tokenizer(
    folder: Path, model: ModelConfig, tokenizer: Tokenizer
) -> tuple[ModelConfig, Family]:
    """Finds the model's family, and writes the tokenizer and the generation settings for it."""
    if isinstance(model.position, Rope):
        model = model.replace(position=model.position.portable(model.head_size))
    origin = tokenizer.settings("config.json").get("model_type")
    family = family_of(model, origin)
    if not isinstance(tokenizer, IdsOnly):
        own_class = str(tokenizer.settings("tokenizer_config.json").get("tokenizer_class"))
        at_home = family.name == origin or own_class.startswith(family.forced_tokenizer or "?")
        if family.forced_tokenizer and not at_home:
            raise UserError(
                f"only {family.name} has this architecture, and transformers would read our "
                f"tokenizer as its {family.forced_tokenizer}; train with that family's tokenizer"
            )
        write_tokenizer(folder, tokenizer, model, same_family=at_home)
    if model.type != "encoder" and model.head != "score":
        generation = tokenizer.settings("generation_config.json") or token_ids(tokenizer, model)
        write_json(folder / "generation_config.json", generation)
    return model, family


def family_of(model: ModelConfig, preferred: object = None) -> Family:
    """The plainest family whose config, read back, is this model's."""
    families = sorted(FAMILIES.values(), key=lambda f: (f.name != preferred, len(f.keys)))
    losses = {}
    for family in families:
        try:
            losses[family.name] = _differences(model, family.read(family.write(model)))
        except ValueError:
            continue
        if not losses[family.name]:
            return family
    nearest = min(losses, key=lambda name: len(losses[name]), default=None)
    reason = (
        f"; the nearest, {nearest}, cannot have {', '.join(losses[nearest])}" if nearest else ""
    )
    raise UserError(f"no Hugging Face family has this architecture{reason}")


def _differences(model: ModelConfig, other: ModelConfig) -> list[str]:
    ours, theirs = (dict(leaves(each.model_dump(mode="json"))) for each in (model, other))
    keys = [key for key in ours | theirs if key not in _NEED_NOT_SURVIVE]
    pairs = {key: (ours.get(key), theirs.get(key)) for key in keys}
    return [
        f"{key}: {a}"
        for key, (a, b) in pairs.items()
        if not (math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b)
    ]


def _write_shards(folder: Path, tensors: dict[str, Tensor]) -> None:
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    if len(shards) == 1:
        return write_safetensors(folder / "model.safetensors", tensors)
    files: Json = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / name, shard)
        files |= dict.fromkeys(shard, name)
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": files}
    write_json(folder / "model.safetensors.index.json", index)
