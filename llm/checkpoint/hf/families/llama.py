from llm.checkpoint.hf.family import Family, Json, Key, Row, Rule, activation, decoder, layer_rows
from llm.checkpoint.hf.rope import rope
from llm.model.config import ModelConfig

KEYS = {
    "vocab_size": Key("vocab_size"),
    "hidden_size": Key("width"),
    "intermediate_size": Key("ffn_width"),
    "num_hidden_layers": Key("layers"),
    "num_attention_heads": Key("heads"),
    "num_key_value_heads": Key("kv_heads", None),
    "head_dim": Key("head_size", None),
    "hidden_act": activation("silu"),
    "max_position_embeddings": Key("max_length", 2048),
    "rms_norm_eps": Key("norm_eps", 1e-6),
    "tie_word_embeddings": Key("tie_embeddings", False),
}
ATTENTION_BIAS = Key("biases", False, {False: (), True: ("output", "qkv")})
LAYER = "model.layers.{}", "decoder.layer_{}"
ROWS = [
    Row("model.embed_tokens.weight", "embedding"),
    Row("lm_head.weight", "unembedding"),
    Row("score.weight", "score"),
    Row("model.norm", "decoder.final_norm"),
    *layer_rows(
        *LAYER,
        [
            Row("input_layernorm", "attention_norm"),
            Row("self_attn.q_proj", "attention.query"),
            Row("self_attn.k_proj", "attention.key"),
            Row("self_attn.v_proj", "attention.value"),
            Row("self_attn.o_proj", "attention.output"),
            Row("self_attn.q_norm", "attention.query_norm"),
            Row("self_attn.k_norm", "attention.key_norm"),
            Row("post_attention_layernorm", "feed_forward_norm"),
            Row("mlp.gate_proj", "feed_forward.gate"),
            Row("mlp.up_proj", "feed_forward.up"),
            Row("mlp.down_proj", "feed_forward.down"),
        ],
    ),
]


def _read_biases(config: Json) -> Json:
    attention, ffn = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
    return {"biases": ["qkv", "output"] * attention + ["ffn"] * ffn}


def _write_biases(model: ModelConfig) -> Json:
    return {"attention_bias": "qkv" in model.biases, "mlp_bias": "ffn" in model.biases}


def _refuse_uneven_heads(model: ModelConfig) -> Json:
    if model.width % model.heads:
        raise ValueError("transformers wants this family's width to be a multiple of its heads")
    return {}


EVEN_HEADS = Rule(lambda _: {}, _refuse_uneven_heads)

FAMILY = Family(
    name="llama",
    architectures=decoder("Llama"),
    keys=KEYS,
    rows=ROWS,
    rules=(rope(), Rule(_read_biases, _write_biases), EVEN_HEADS),
    unused=r".*\.rotary_emb\.inv_freq",
    aliases={r"^(?=embed_tokens|layers|norm)": "model."},
)
