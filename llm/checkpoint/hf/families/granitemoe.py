from llm.checkpoint.hf.families import llama, mixtral
from llm.checkpoint.hf.family import Key, Row, Rule, layer_rows
from llm.checkpoint.hf.rope import rope

_ROWS = [
    Row("block_sparse_moe.router.layer", "experts.router"),
    Row("block_sparse_moe.input_linear", ("experts.gate", "experts.up"), "E *F D"),
    Row("block_sparse_moe.output_linear", "experts.down", "E D F"),
]
_LOGIT_SCALE = Rule(
    lambda config: {"logit_scale": 1 / config.get("logits_scaling", 1)},
    lambda model: {"logits_scaling": 1 / model.logit_scale},
)

FAMILY = llama.FAMILY.but(
    name="granitemoe",
    architectures={"tokens": "GraniteMoeForCausalLM"},
    keys={
        **llama.KEYS,
        **mixtral.EXPERT_KEYS,
        "attention_bias": llama.ATTENTION_BIAS,
        "attention_multiplier": Key("attention_scale", 1.0),
        "embedding_multiplier": Key("embedding_scale", 1.0),
        "residual_multiplier": Key("residual_scale", 1.0),
    },
    rows=llama.ROWS + layer_rows(*llama.LAYER, _ROWS),
    rules=(rope(), _LOGIT_SCALE),
    fixed=mixtral.EXPERTS,
)
