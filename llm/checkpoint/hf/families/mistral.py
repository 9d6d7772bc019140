from llm.checkpoint.hf.families import llama
from llm.checkpoint.hf.family import Key, decoder
from llm.checkpoint.hf.rope import rope

FAMILY = llama.FAMILY.but(
    name="mistral",
    architectures=decoder("Mistral"),
    keys=llama.KEYS
    | {
        "num_key_value_heads": Key("kv_heads", 8),
        "max_position_embeddings": Key("max_length", 131072),
        "sliding_window": Key("window", 4096),
    },
    rules=(rope(),),
    assumed={"layer_types": None},  # transformers reads these as another family
)
