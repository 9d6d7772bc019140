from llm.checkpoint.hf.family import Family, Json, Key, Row, Rule, layer_rows
from llm.model.config import ModelConfig

_FEED_FORWARDS = {
    "relu": ("relu", False),
    "gelu": ("gelu", False),
    "silu": ("silu", False),
    "gated-gelu": ("gelu_tanh", True),
    "gated-relu": ("relu", True),
    "gated-silu": ("silu", True),
}


def _stack(name: str, sublayers: dict[str, str]) -> list[Row]:
    rows = []
    for n, (theirs, ours) in enumerate(sublayers.items()):
        rows.append(Row(f"{n}.layer_norm", f"{ours}_norm"))
        parts = {"q": "query", "k": "key", "v": "value", "o": "output"}
        if ours == "feed_forward":
            parts = {"wi_0": "gate", "wo": "down"}
            rows.append(Row(f"{n}.{theirs}.wi_1", f"{ours}.up", only_if=lambda model: model.gated))
            rows.append(
                Row(f"{n}.{theirs}.wi", f"{ours}.up", only_if=lambda model: not model.gated)
            )
        rows += [Row(f"{n}.{theirs}.{a}", f"{ours}.{b}") for a, b in parts.items()]
    return [
        *layer_rows(name + ".block.{}.layer", name + ".layer_{}", rows),
        Row(
            f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
            f"{name}.buckets",
        ),
        Row(f"{name}.final_layer_norm", f"{name}.final_norm"),
    ]


def _read(config: Json) -> Json:
    if (kind := config.get("feed_forward_proj", "relu")) not in _FEED_FORWARDS:
        raise ValueError(f"feed_forward_proj: {kind!r:.80} is not supported")
    activation, gated = _FEED_FORWARDS[kind]
    # transformers 5 says that all embeddings are tied, and keeps the scale in a key of its own.
    scaled = config.get("scale_decoder_outputs", config["tie_word_embeddings"])
    return {
        "layers": config["num_decoder_layers"] or config["num_layers"],
        "activation": activation,
        "gated": gated,
        "logit_scale": config["d_model"] ** -0.5 if scaled else 1,
    }


def _write(model: ModelConfig) -> Json:
    kinds = [k for k, ours in _FEED_FORWARDS.items() if ours == (model.activation, model.gated)]
    config = {"feed_forward_proj": next(iter(kinds), "relu"), "is_encoder_decoder": True}
    return config | {"scale_decoder_outputs": model.logit_scale != 1}


FAMILY = Family(
    name="t5",
    architectures={"tokens": "T5ForConditionalGeneration"},
    keys={
        "vocab_size": Key("vocab_size"),
        "d_model": Key("width"),
        "d_kv": Key("head_size"),
        "d_ff": Key("ffn_width"),
        "num_heads": Key("heads"),
        "num_layers": Key("encoder_layers"),
        "num_decoder_layers": Key("layers", None),
        "n_positions": Key("max_length", 512),
        "relative_attention_num_buckets": Key("position.count", 32),
        "relative_attention_max_distance": Key("position.max_distance", 128),
        "layer_norm_epsilon": Key("norm_eps", 1e-6),
        "dropout_rate": Key("dropout", 0.1),
        "decoder_start_token_id": Key("start_id", 0),
        "tie_word_embeddings": Key("tie_embeddings", True),
    },
    rows=[
        Row("shared.weight", "embedding"),
        Row("lm_head.weight", "unembedding"),
        *_stack("encoder", {"SelfAttention": "attention", "DenseReluDense": "feed_forward"}),
        *_stack(
            "decoder",
            {
                "SelfAttention": "attention",
                "EncDecAttention": "cross",
                "DenseReluDense": "feed_forward",
            },
        ),
    ],
    rules=(Rule(_read, _write),),
    fixed={"type": "encoder_decoder", "position.type": "buckets", "attention_scale": 1},
    unused=r".*\.embed_tokens\.weight|.*\.EncDecAttention\.relative_attention_bias\.weight",
)
