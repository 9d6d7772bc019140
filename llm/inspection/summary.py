"""What a model is, and what a text costs in its tokenizer. No weights are read."""

import collections
import math
import re
from typing import Any

from llm.data.tokenizer import Tokenizer, utf8
from llm.model import cost
from llm.model.config import ModelConfig
from llm.model.transformer import layout_of
from llm.model.weights import flatten


def summary(config: ModelConfig) -> dict[str, Any]:
    """Parameters that differ only in their layer are listed once."""
    kinds = collections.Counter(
        (re.sub(r"layer_\d+", "layer_*", name), weight.shape)
        for name, weight in flatten(layout_of(config)).items()
    )
    return {
        "model": config.model_dump(mode="json"),
        "parameters": cost.parameter_count(config),
        "active_parameters": cost.active_parameter_count(config),
        "arrays": [
            {"name": name, "shape": list(shape), "count": n, "parameters": n * math.prod(shape)}
            for (name, shape), n in kinds.items()
        ],
    }


def tokens(tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    """Without the special tokens that the tokenizer puts around a text."""
    (ids,) = tokenizer.encode_plain([utf8(text)])
    return {
        "ids": ids,
        "tokens": list(map(tokenizer.spelling, ids)),
        "characters": len(text),
        "tokens_per_character": len(ids) / max(1, len(text)),
        "bytes_per_token": len(text.encode()) / max(1, len(ids)),
    }
