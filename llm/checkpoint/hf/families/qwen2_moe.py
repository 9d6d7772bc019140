from llm.checkpoint.hf.families import llama, qwen2
from llm.checkpoint.hf.family import Json, Key, Row, Rule, decoder, layer_rows
from llm.checkpoint.hf.rope import rope
from llm.model.config import ModelConfig

EXPERT_KEYS = {
    "num_experts": Key("experts.count"),
    "num_experts_per_tok": Key("experts.active"),
    "moe_intermediate_size": Key("experts.width"),
    "norm_topk_prob": Key("experts.normalise", False),
    "router_aux_loss_coef": Key("experts.balance_loss", 0.001),
}
_ROWS = [
    Row("mlp.gate", "experts.router"),
    Row("mlp.experts.{e}.gate_proj", "experts.gate", "F D"),
    Row("mlp.experts.{e}.up_proj", "experts.up", "F D"),
    Row("mlp.experts.{e}.down_proj", "experts.down", "D F"),
    Row("mlp.shared_expert.gate_proj", "experts.shared.gate"),
    Row("mlp.shared_expert.up_proj", "experts.shared.up"),
    Row("mlp.shared_expert.down_proj", "experts.shared.down"),
    Row("mlp.shared_expert_gate", "experts.shared_gate"),
]


def _read_dense(config: Json) -> Json:
    step, listed = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    layers = range(min(config["num_hidden_layers"], 4096))
    return {"experts.dense_layers": [n for n in layers if n in listed or (n + 1) % step]}


def _write_dense(model: ModelConfig) -> Json:
    return {"mlp_only_layers": list(model.experts.dense_layers if model.experts else ())}


def _insist_on_shared(model: ModelConfig) -> Json:
    if not (model.experts and model.experts.shared_width):
        raise ValueError("this family always has a shared expert")
    return {}


DENSE_LAYERS = Rule(_read_dense, _write_dense)

FAMILY = llama.FAMILY.but(
    name="qwen2_moe",
    architectures=decoder("Qwen2Moe"),
    keys={
        **qwen2.KEYS,
        **EXPERT_KEYS,
        "num_key_value_heads": Key("kv_heads", 16),
        "shared_expert_intermediate_size": Key("experts.shared_width"),
        "qkv_bias": Key("biases", True, {True: ("qkv",), False: ()}),
    },
    rows=llama.ROWS + layer_rows(*llama.LAYER, _ROWS),
    rules=(
        rope(),
        qwen2.windows(lambda config, n: n % 2 == 0 and n < config.get("max_window_layers", 28)),
        DENSE_LAYERS,
        Rule(lambda _: {}, _insist_on_shared),
    ),
    fixed={"experts.z_loss": 0},
)
