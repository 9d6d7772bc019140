"""What transformers computes. Run it in the peers' torch environment.

`tiny DIR` writes a tiny random model of each family, with its logits, as the tests' references.
`insides DIR OUT.npz MODEL...` and `induction MODEL` serve the tests of inspection.
`serve` answers requests on stdin, one JSON object a line, for the tests that face transformers.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

VOCABULARY, LENGTH = 40, 32
LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
ROTARY = LLAMA | {"num_hidden_layers": 1, "head_dim": 8}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = (
    LLAMA | SLIDING | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
)
BERT = {key: size for key, size in LLAMA.items() if key != "num_key_value_heads"}
T5 = {
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 12,
    "num_heads": 2,
    "num_layers": 1,
    "num_decoder_layers": 2,
}
T5 |= {"decoder_start_token_id": 0}


def scaled(kind: str, longest: int = 64, **values: Any) -> tuple[str, dict[str, Any]]:
    if kind not in ("linear", "dynamic"):
        values["original_max_position_embeddings"] = 16
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **values}
    return "LlamaForCausalLM", ROTARY | {
        "rope_parameters": rope,
        "max_position_embeddings": longest,
    }


CASES = {
    "llama": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}),
    "llama_biased": ("LlamaForCausalLM", ROTARY | {"attention_bias": True, "mlp_bias": True}),
    "llama_linear": scaled("linear"),
    "llama_dynamic": scaled("dynamic", longest=16),
    "llama_yarn": scaled("yarn", beta_fast=2.0, beta_slow=0.5, mscale=1.0, mscale_all_dim=0.5),
    "llama_llama3": scaled("llama3", low_freq_factor=0.5, high_freq_factor=2.0),
    "llama_longrope": scaled("longrope", short_factor=[1, 1.1, 1.2, 1.3], long_factor=[1, 2, 3, 4]),
    "mistral": ("MistralForCausalLM", LLAMA | {"sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", LLAMA | SLIDING),
    "qwen3": ("Qwen3ForCausalLM", LLAMA | {"head_dim": 6}),
    "gemma2": (
        "Gemma2ForCausalLM",
        LLAMA
        | {"head_dim": 6, "sliding_window": 5, "query_pre_attn_scalar": 3}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "mixtral": ("MixtralForCausalLM", LLAMA | MOE),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        QWEN_MOE | {"shared_expert_intermediate_size": 10, "mlp_only_layers": [0]},
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLM", QWEN_MOE | {"norm_topk_prob": True}),
    "granitemoe": (
        "GraniteMoeForCausalLM",
        LLAMA
        | MOE
        | {"embedding_multiplier": 3.0, "logits_scaling": 2.0}
        | {"residual_multiplier": 0.4, "attention_multiplier": 0.3},
    ),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 12, "n_layer": 2, "n_head": 3, "n_positions": 48}),
    "bloom": ("BloomForCausalLM", {"hidden_size": 12, "n_layer": 2, "n_head": 6}),
    "bert": ("BertForMaskedLM", BERT),
    "bert_classifier": ("BertForSequenceClassification", BERT | {"num_labels": 3}),
    "t5": ("T5ForConditionalGeneration", T5),
    "t5_flan": (
        "T5ForConditionalGeneration",
        T5
        | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20},
    ),
}


def logits(model: Any, ids: list[int], decoder_ids: list[int] | None) -> np.ndarray:
    inputs = {"decoder_input_ids": torch.tensor([decoder_ids])} if decoder_ids else {}
    with torch.no_grad():
        return model(torch.tensor([ids]), **inputs).logits[0].numpy()


def load(folder: str | Path) -> tuple[Any, dict[str, Any]]:
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    # Only the eager attention applies a soft cap.
    return getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )


def write_tiny(root: Path) -> None:
    for case, (name, settings) in CASES.items():
        torch.manual_seed(0)
        kind, folder = getattr(transformers, name), root / case
        ends = {"bos_token_id": 1, "eos_token_id": 2}
        model = kind(kind.config_class(vocab_size=VOCABULARY, **ends, **settings))
        if case == "t5_flan":
            model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
        for (
            parameter
        ) in model.parameters():  # norms and biases too, or a dropped one would not show
            parameter.data += 0.3 * torch.randn_like(parameter)
        shutil.rmtree(folder, ignore_errors=True)
        model.save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        ids = torch.randint(3, VOCABULARY, (LENGTH,)).tolist()
        decoder_ids = ids[:7:-1] if model.config.is_encoder_decoder else []
        expected = logits(load(folder)[0], ids, decoder_ids)
        np.savez(folder / "expected.npz", ids=ids, decoder_ids=decoder_ids, logits=expected)


def write_insides(root: Path, output: str, *cases: str) -> None:
    """The attention maps and hidden states of some models, under our names."""
    found = {}
    for case in cases:
        model, ids = (
            load(root / case if (root / case).exists() else case)[0],
            [[5, 9, 30, 7, 12, 8]],
        )
        inputs = {
            "input_ids": torch.tensor(ids),
            "output_attentions": True,
            "output_hidden_states": True,
        }
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([[0, 11, 6, 21]])
        own = "decoder_" if model.can_generate() else "encoder_"
        for key, values in model(**inputs).items():
            if key.endswith(("attentions", "hidden_states")) and values:
                name = key if key.startswith(("encoder", "decoder", "cross")) else own + key
                name = name.replace("hidden_", "").removesuffix("s" if "attention" in key else "")
                found[f"{case}:{name}"] = torch.cat(values).detach().numpy()
    np.savez_compressed(output, **found)


def print_induction_scores(name: str) -> None:
    """On its own random tokens."""
    model, tokens = load(name)[0], torch.randint(50_000, (8, 50), generator=torch.manual_seed(1))
    ids = torch.hstack([torch.full((8, 1), model.config.bos_token_id), tokens, tokens])
    maps = torch.stack(model(ids, output_attentions=True).attentions)
    print(json.dumps(maps.diagonal(-49, -2, -1)[..., 2:].mean((1, 3)).tolist()))


def answer(request: dict[str, Any]) -> dict[str, Any]:
    model, info = load(request["folder"])
    result = {
        "missing": sorted(info["missing_keys"]),
        "unexpected": sorted(info["unexpected_keys"]),
    }
    np.save(request["logits"], logits(model, request["ids"], request["decoder_ids"]))
    if count := request["greedy"]:
        output = model.generate(
            torch.tensor([request["ids"]]), max_new_tokens=count, do_sample=False
        )
        result["greedy"] = output[
            0, 1 if request["decoder_ids"] else len(request["ids"]) :
        ].tolist()
    if texts := request["texts"]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(request["folder"])
        result |= {"ids": tokenizer(texts).input_ids, "chat_template": tokenizer.chat_template}
    return result


if __name__ == "__main__":
    if sys.argv[1] == "tiny":
        write_tiny(Path(sys.argv[2]))
    elif sys.argv[1] == "insides":
        write_insides(Path(sys.argv[2]), *sys.argv[3:])
    elif sys.argv[1] == "induction":
        print_induction_scores(sys.argv[2])
    else:
        for line in sys.stdin:
            try:
                result = answer(json.loads(line))
            except Exception as error:  # fails the one test that asked
                result = {"error": repr(error)}
            print("RESULT", json.dumps(result), flush=True)
