from llm.checkpoint.hf.families import gpt2
from llm.checkpoint.hf.family import Family, Json, Key, Row, Rule, activation, layer_rows
from llm.model.config import ModelConfig

_CLASSES = {
    "transformed_tokens": "BertForMaskedLM",
    "classes": "BertForSequenceClassification",
    "none": "BertModel",
}
_LAYER = [
    Row("attention.self.query", "attention.query"),
    Row("attention.self.key", "attention.key"),
    Row("attention.self.value", "attention.value"),
    Row("attention.output.dense", "attention.output"),
    Row("attention.output.LayerNorm", "attention_norm"),
    Row("intermediate.dense", "feed_forward.up"),
    Row("output.dense", "feed_forward.down"),
    Row("output.LayerNorm", "feed_forward_norm"),
]


def _read_head(config: Json) -> Json:
    heads = {name: head for head, name in _CLASSES.items()}
    heads["BertForPreTraining"] = "transformed_tokens"
    if (name := (config.get("architectures") or ["BertForMaskedLM"])[0]) not in heads:
        raise ValueError(f"{name!s:.80} is not supported, only {', '.join(heads)}")
    if heads[name] != "classes":
        return {"head": heads[name]}
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return {"head": "classes", "pooler": True, "labels": [names[str(n)] for n in range(len(names))]}


def _write_labels(model: ModelConfig) -> Json:
    names = {str(n): label for n, label in enumerate(model.labels)}
    return {"id2label": names, "label2id": {v: int(k) for k, v in names.items()}} if names else {}


FAMILY = Family(
    name="bert",
    architectures=_CLASSES,
    keys={
        "vocab_size": Key("vocab_size"),
        "hidden_size": Key("width"),
        "num_hidden_layers": Key("layers"),
        "num_attention_heads": Key("heads"),
        "intermediate_size": Key("ffn_width"),
        "hidden_act": activation("gelu"),
        "max_position_embeddings": Key("max_length", 512),
        "type_vocab_size": Key("token_types", 2, {n: n for n in range(1, 17)}),
        "layer_norm_eps": Key("norm_eps", 1e-12),
        "hidden_dropout_prob": Key("dropout", 0.1),
        "attention_probs_dropout_prob": Key("dropout", 0.1),
    },
    rows=[
        Row("bert.embeddings.word_embeddings.weight", "embedding"),
        Row("bert.embeddings.position_embeddings.weight", "encoder.positions"),
        Row("bert.embeddings.token_type_embeddings.weight", "encoder.token_types"),
        Row("bert.embeddings.LayerNorm", "encoder.embedding_norm"),
        *layer_rows("bert.encoder.layer.{}", "encoder.layer_{}", _LAYER),
        Row("bert.pooler.dense", "pooler"),
        Row("cls.predictions.transform.dense", "transform"),
        Row("cls.predictions.transform.LayerNorm", "transform_norm"),
        Row("cls.predictions.decoder.weight", "unembedding"),
        Row("cls.predictions.bias", "token_bias"),
        Row("classifier.weight", "classes"),
        Row("classifier.bias", "class_bias"),
    ],
    rules=(Rule(_read_head, _write_labels),),
    fixed=gpt2.CLASSIC
    | {"type": "encoder", "position": "learned", "norm_placement": "post", "embedding_norm": True},
    assumed={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "tie_word_embeddings": True,
        "problem_type": "single_label_classification",
    },
    unused=r"cls\.seq_relationship\..*|cls\.predictions\.decoder\.bias|.*\.position_ids",
    aliases={
        r"^(?=embeddings|encoder|pooler)": "bert.",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
    },
)
