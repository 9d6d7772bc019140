"""RoPE settings, in the spellings of transformers 4 and 5."""

import math

from llm.checkpoint.hf.family import Json, Rule
from llm.model.config import ModelConfig
from llm.ops.rope import Rope

_ORIGINAL = "original_max_position_embeddings"


def rope(default_theta: float = 10_000.0) -> Rule:
    return Rule(lambda config: {"position": _read(config, default_theta)}, _write)


def _read(config: Json, default_theta: float) -> Json:
    loose = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    values: Json = {}
    for block in (loose, config.get("rope_scaling"), config.get("rope_parameters")):
        for name, value in (block or {}).items():
            name = "type" if name == "rope_type" else name
            if value is not None and values.setdefault(name, value) != value:
                raise ValueError(
                    f"the RoPE setting {name:.80} is both {values[name]!r:.80} and {value!r:.80}"
                )
    if values.pop("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    theta, kind = values.pop("rope_theta", default_theta), values.pop("type", "default")
    if kind == "default":
        if values:
            raise ValueError(f"the RoPE settings {list(values)} need a rope_type")
        return {"theta": theta}

    longest, inner = config["max_position_embeddings"], values.pop(_ORIGINAL, None)
    if kind == "dynamic":
        values["original_length"] = longest
    elif kind == "linear":
        values["original_length"] = config.get(_ORIGINAL) or inner
    else:
        values["original_length"] = config.get(_ORIGINAL) or inner or longest
        values.setdefault("factor", longest / values["original_length"])
    if kind == "yarn":
        values.pop("finetuned", None)  # only the authors' own code reads it
        scales = values.pop("mscale", None), values.pop("mscale_all_dim", None)
        if all(scales):
            upper, lower = (1 + 0.1 * scale * math.log(values["factor"]) for scale in scales)
            values.setdefault("attention_factor", upper / lower)
    return {"theta": theta, "scaling": {"type": kind, **values}}


def _write(model: ModelConfig) -> Json:
    """In the spelling of transformers 4, which 5 reads too."""
    if not isinstance(position := model.position, Rope):
        return {}
    config: Json = {"rope_theta": position.theta, "rope_scaling": None}
    if position.scaling:
        scaling = position.scaling.model_dump(mode="json", exclude_none=True)
        kind, original = scaling.pop("type"), scaling.pop("original_length", None)
        if kind == "dynamic":
            config["max_position_embeddings"] = original
        elif original:
            scaling[_ORIGINAL] = original
        if kind == "longrope":
            config[_ORIGINAL] = original
        config["rope_scaling"] = {"rope_type": kind, **scaling}
    return config
