from llm.checkpoint.hf.families import llama, mistral
from llm.checkpoint.hf.family import Key, Row, decoder, layer_rows
from llm.checkpoint.hf.rope import rope

EXPERTS = {"experts.normalise": True, "experts.z_loss": 0}
EXPERT_KEYS = {
    "num_local_experts": Key("experts.count", 8),
    "num_experts_per_tok": Key("experts.active", 2),
    "router_aux_loss_coef": Key("experts.balance_loss", 0.001),
}
_ROWS = [
    Row("block_sparse_moe.gate", "experts.router"),
    Row("block_sparse_moe.experts.{e}.w1", "experts.gate", "F D"),
    Row("block_sparse_moe.experts.{e}.w3", "experts.up", "F D"),
    Row("block_sparse_moe.experts.{e}.w2", "experts.down", "D F"),
]

FAMILY = mistral.FAMILY.but(
    name="mixtral",
    architectures=decoder("Mixtral"),
    keys={
        **mistral.FAMILY.keys,
        **EXPERT_KEYS,
        "rms_norm_eps": Key("norm_eps", 1e-5),
        "sliding_window": Key("window", None),
    },
    rows=llama.ROWS + layer_rows(*llama.LAYER, _ROWS),
    rules=(rope(1e6),),
    fixed=EXPERTS,
    assumed={},
)
