from collections.abc import Callable

from llm.checkpoint.hf.families import llama
from llm.checkpoint.hf.family import Json, Key, Rule, decoder
from llm.checkpoint.hf.rope import rope
from llm.model.config import ModelConfig

KEYS = llama.KEYS | {
    "num_key_value_heads": Key("kv_heads", 32),
    "max_position_embeddings": Key("max_length", 32768),
}
_KINDS = "full_attention", "sliding_attention"


def windows(slides: Callable[[Json, int], bool], always_on: bool = False) -> Rule:
    """`slides` says which layers have the window if the config lists no `layer_types`."""

    def read(config: Json) -> Json:
        if not (always_on or config.get("use_sliding_window")):
            return {}
        layers = range(min(config["num_hidden_layers"], 4096))
        kinds = config.get("layer_types") or [_KINDS[slides(config, n)] for n in layers]
        if len(kinds) != len(layers) or set(kinds) - set(_KINDS):
            raise ValueError(f"layer_types must hold one of {_KINDS} for each layer")
        full = [n for n in layers if kinds[n] == _KINDS[0]]
        return {"window": config.get("sliding_window", 4096), "global_layers": full}

    def write(model: ModelConfig) -> Json:
        sliding = [bool(model.window) and n not in model.global_layers for n in range(model.layers)]
        return {
            "use_sliding_window": any(sliding),
            "sliding_window": model.window or 4096,
            "layer_types": [_KINDS[each] for each in sliding],
        }

    return Rule(read, write)


RULES = rope(), windows(lambda config, layer: layer >= config.get("max_window_layers", 28))

FAMILY = llama.FAMILY.but(
    name="qwen2",
    architectures=decoder("Qwen2"),
    keys=KEYS,
    rules=RULES,
    fixed={"biases": ["qkv"]},
    forced_tokenizer="Qwen2Tokenizer",
)
