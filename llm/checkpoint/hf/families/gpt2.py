from llm.checkpoint.hf.family import Family, Key, Row, activation, decoder, layer_rows

QKV = "attention.query", "attention.key", "attention.value"
CLASSIC = {"norm": "layer", "gated": False, "biases": ["qkv", "output", "ffn"]}

# These matrices have their inputs first.
_LAYER = [
    Row("ln_1", "attention_norm"),
    Row("attn.c_attn", QKV, "D *NH"),
    Row("attn.c_proj", "attention.output", "NH D"),
    Row("ln_2", "feed_forward_norm"),
    Row("mlp.c_fc", "feed_forward.up", "D F"),
    Row("mlp.c_proj", "feed_forward.down", "F D"),
]

FAMILY = Family(
    name="gpt2",
    architectures=decoder("GPT2", "LMHeadModel"),
    keys={
        "vocab_size": Key("vocab_size"),
        "n_embd": Key("width"),
        "n_layer": Key("layers"),
        "n_head": Key("heads"),
        "n_inner": Key("ffn_width", None),
        "n_positions": Key("max_length", 1024),
        "activation_function": activation("gelu_new"),
        "layer_norm_epsilon": Key("norm_eps", 1e-5),
        "tie_word_embeddings": Key("tie_embeddings", True),
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], Key("dropout", 0.1)),
    },
    rows=[
        Row("transformer.wte.weight", "embedding"),
        Row("transformer.wpe.weight", "decoder.positions"),
        Row("transformer.ln_f", "decoder.final_norm"),
        Row("lm_head.weight", "unembedding"),
        Row("score.weight", "score"),
        *layer_rows("transformer.h.{}", "decoder.layer_{}", _LAYER),
    ],
    fixed=CLASSIC | {"position": "learned"},
    assumed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    unused=r".*\.attn\.(masked_)?bias",
    aliases={r"^(?!transformer\.|lm_head\.|score\.)": "transformer."},
)
