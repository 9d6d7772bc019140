from llm.checkpoint.hf.families import llama, qwen2
from llm.checkpoint.hf.family import Json, Key, Row, Rule, activation, decoder, layer_rows
from llm.checkpoint.hf.rope import rope
from llm.model.config import ModelConfig

_NORMS = [
    Row("post_attention_layernorm", "attention_output_norm"),
    Row("pre_feedforward_layernorm", "feed_forward_norm"),
    Row("post_feedforward_layernorm", "feed_forward_output_norm"),
]


def _read_scales(config: Json) -> Json:
    return {
        "embedding_scale": config["hidden_size"] ** 0.5,
        "attention_scale": config.get("query_pre_attn_scalar", 256) ** -0.5,
    }


def _write_scales(model: ModelConfig) -> Json:
    return {"query_pre_attn_scalar": round(model.attention_scale**-2)}


FAMILY = llama.FAMILY.but(
    name="gemma2",
    architectures=decoder("Gemma2"),
    keys={
        **{name: key for name, key in llama.KEYS.items() if name != "hidden_act"},
        "hidden_activation": activation("gelu_pytorch_tanh"),
        "num_key_value_heads": Key("kv_heads", 4),
        "head_dim": Key("head_size", 256),
        "max_position_embeddings": Key("max_length", 8192),
        "tie_word_embeddings": Key("tie_embeddings", True),
        "attention_bias": llama.ATTENTION_BIAS,
        "attn_logit_softcapping": Key("attention_cap", 50.0),
        "final_logit_softcapping": Key("logit_cap", 30.0),
    },
    rows=[row for row in llama.ROWS if "post_attention" not in row.theirs]
    + layer_rows(*llama.LAYER, _NORMS),
    rules=(
        rope(),
        qwen2.windows(lambda _, layer: layer % 2 == 0, always_on=True),
        Rule(_read_scales, _write_scales),
        llama.EVEN_HEADS,
    ),
    fixed={"norm": "rms_offset", "norm_placement": "sandwich"},
    assumed={"use_bidirectional_attention": False},
)
