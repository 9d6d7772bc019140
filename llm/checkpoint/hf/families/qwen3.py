from llm.checkpoint.hf.families import llama, qwen2
from llm.checkpoint.hf.family import Key, decoder

FAMILY = llama.FAMILY.but(
    name="qwen3",
    architectures=decoder("Qwen3"),
    keys=qwen2.KEYS | {"head_dim": Key("head_size", 128), "attention_bias": llama.ATTENTION_BIAS},
    rules=qwen2.RULES,
    fixed={"qk_norm": True},
)
