from llm.checkpoint.hf.families import llama, qwen2, qwen2_moe
from llm.checkpoint.hf.family import Key, Rule, decoder
from llm.checkpoint.hf.rope import rope

_WINDOW = Rule(
    lambda c: {"window": c.get("sliding_window", 4096)} if c.get("use_sliding_window") else {},
    lambda model: {"use_sliding_window": bool(model.window), "sliding_window": model.window},
)
# transformers 5 saves the number of experts under a name of its own.
_COUNT = Rule(
    lambda c: {"experts.count": c["num_experts"] or c.get("num_local_experts")}, lambda _: {}
)

FAMILY = qwen2_moe.FAMILY.but(
    name="qwen3_moe",
    architectures=decoder("Qwen3Moe"),
    keys={
        **qwen2.KEYS,
        **qwen2_moe.EXPERT_KEYS,
        "num_experts": Key("experts.count", None),
        "num_key_value_heads": Key("kv_heads", 4),
        "attention_bias": llama.ATTENTION_BIAS,
    },
    rules=(rope(), _WINDOW, _COUNT, qwen2_moe.DENSE_LAYERS),
    fixed={"qk_norm": True, "experts.z_loss": 0},
)
