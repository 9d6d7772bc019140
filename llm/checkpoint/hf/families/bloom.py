from llm.checkpoint.hf.families import gpt2
from llm.checkpoint.hf.family import Family, Json, Key, Row, Rule, decoder, layer_rows

_LAYER = [
    Row("input_layernorm", "attention_norm"),
    Row("self_attention.query_key_value", gpt2.QKV, "N*H D"),
    Row("self_attention.dense", "attention.output"),
    Row("post_attention_layernorm", "feed_forward_norm"),
    Row("mlp.dense_h_to_4h", "feed_forward.up"),
    Row("mlp.dense_4h_to_h", "feed_forward.down"),
]


def _read_sizes(config: Json) -> Json:
    """Published configs spell these in several ways."""
    return {
        "width": config.get("n_embed") or config["hidden_size"],
        "layers": config.get("num_hidden_layers") or config["n_layer"],
        "heads": config.get("num_attention_heads") or config["n_head"],
    }


FAMILY = Family(
    name="bloom",
    architectures=decoder("Bloom"),
    keys={
        "vocab_size": Key("vocab_size"),
        "hidden_size": Key("width", 64),
        "n_layer": Key("layers", 2),
        "n_head": Key("heads", 8),
        "layer_norm_epsilon": Key("norm_eps", 1e-5),
        "hidden_dropout": Key("dropout", 0.0),
        "tie_word_embeddings": Key("tie_embeddings", True),
    },
    rows=[
        Row("transformer.word_embeddings.weight", "embedding"),
        Row("transformer.word_embeddings_layernorm", "decoder.embedding_norm"),
        Row("transformer.ln_f", "decoder.final_norm"),
        Row("lm_head.weight", "unembedding"),
        Row("score.weight", "score"),
        *layer_rows("transformer.h.{}", "decoder.layer_{}", _LAYER),
    ],
    rules=(Rule(_read_sizes, lambda _: {}),),
    fixed=gpt2.CLASSIC | {"position": "alibi", "activation": "gelu_tanh", "embedding_norm": True},
    assumed={"apply_residual_connection_post_layernorm": False},
    aliases=gpt2.FAMILY.aliases,
)
