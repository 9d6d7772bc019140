"""Benchmark worker that times a transformers Llama or Mixtral, by default under `torch.compile`.

It prints a RESULT line once warm, then one for each step count read from stdin.
"""

import json
import sys
import time
from typing import Any

import torch
import transformers


def main(workload: dict[str, Any]) -> None:
    family, experts = transformers.LlamaConfig, {}
    if workload["experts"]:
        family = transformers.MixtralConfig
        experts = {
            "num_local_experts": workload["experts"],
            "num_experts_per_tok": workload["active"],
        }
        experts["experts_implementation"] = "grouped_mm"  # faster than its loop
    config = family(
        vocab_size=workload["vocab_size"],
        hidden_size=workload["width"],
        intermediate_size=workload["ffn_width"],
        num_hidden_layers=workload["layers"],
        num_attention_heads=workload["heads"],
        num_key_value_heads=workload["kv_heads"],
        head_dim=workload["head_size"],
        tie_word_embeddings=True,
        use_cache=False,
        **experts,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    compiled = torch.compile(model, dynamic=False) if workload["compile"] else model
    shape = (workload["batch_size"], workload["seq_len"])
    parts = torch.randint(config.vocab_size, shape).to(device).split(workload["micro_batch_size"])

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            for ids in parts:
                with torch.autocast(device, dtype=torch.bfloat16):
                    loss = compiled(input_ids=ids, labels=ids).loss / len(parts)
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        next(model.parameters()).flatten()[0].item()  # waits for a GPU
        return time.perf_counter() - start

    first, second = run(1), run(1)
    version = f"{transformers.__version__} on torch {torch.__version__}"
    report(compile_seconds=first - second, parameters=model.num_parameters(), version=version)
    for line in sys.stdin:
        report(seconds=run(int(line)))


def report(**result: object) -> None:
    print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
