"""Benchmark worker that times a transformers Llama or Mixtral, by default under `torch.compile`.

It prints a RESULT line once warm, then one for each step count read from stdin.
"""

import json
import sys
import time
from typing import Any

import torch
import transformers
from precision import BFLOAT16

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def config_of(workload: dict[str, Any]) -> transformers.PreTrainedConfig:
    family, experts = transformers.LlamaConfig, {}
    if workload["experts"]:
        family = transformers.MixtralConfig
        experts = {
            "num_local_experts": workload["experts"],
            "num_experts_per_tok": workload["active"],
        }
        experts["experts_implementation"] = "grouped_mm"  # faster than its loop
    return family(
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


class Trainer:
    """A row holds one token more than the model reads."""

    def __init__(self, workload: dict[str, Any]) -> None:
        self.model = model = transformers.AutoModelForCausalLM.from_config(config_of(workload))
        parameters = list(model.to(DEVICE).parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self.compiled = torch.compile(model, dynamic=False) if workload["compile"] else model
        self.micro_batch_size = workload["micro_batch_size"]
        version = f"{transformers.__version__} on torch {torch.__version__}"
        self.facts = {"parameters": model.num_parameters(), "version": version}

    def step(self, batch: torch.Tensor) -> None:
        parts = batch.split(self.micro_batch_size)
        for rows in parts:
            (loss(self.compiled, rows) / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self, rows: torch.Tensor) -> float:
        return sum(loss(self.model, row).item() for row in rows.split(1)) / len(rows)


def loss(model: Any, rows: torch.Tensor) -> torch.Tensor:
    ids, targets = (x.contiguous().to(DEVICE) for x in (rows[:, :-1], rows[:, 1:]))
    with torch.autocast(DEVICE, dtype=torch.bfloat16, enabled=BFLOAT16):
        return model(input_ids=ids, labels=targets, shift_labels=targets).loss


def main(workload: dict[str, Any]) -> None:
    trainer = Trainer(workload)
    batch = torch.randint(workload["vocab_size"], (workload["batch_size"], workload["seq_len"] + 1))

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            trainer.step(batch)
        next(trainer.model.parameters()).flatten()[0].item()  # waits for a GPU
        return time.perf_counter() - start

    first, second = run(1), run(1)
    report(compile_seconds=first - second, **trainer.facts)
    for line in sys.stdin:
        report(seconds=run(int(line)))


def report(**result: object) -> None:
    print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
