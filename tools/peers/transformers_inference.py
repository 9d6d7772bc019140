"""transformers' side of benchmark_inference.py, in loops that are leaner than its `generate`."""

import time

import torch
import transformers
from serving import SETTINGS, serve

torch.set_grad_enabled(False)
model = transformers.AutoModelForCausalLM.from_pretrained(SETTINGS["model"], **SETTINGS["load"])


def extend(ids: torch.Tensor, cache: transformers.Cache | None, tokens: int) -> tuple:
    for _ in range(tokens):
        output = model(ids, past_key_values=cache, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values
    return ids, cache


def decode(prompts: list[list[int]], tokens: int) -> dict:
    state = extend(torch.tensor(prompts), None, 1)
    started = time.perf_counter()
    extend(*state, tokens)
    return {"rate": len(prompts) * tokens / (time.perf_counter() - started)}


def prefill(prompts: list[list[int]], tokens: int) -> dict:
    started = time.perf_counter()
    for ids in prompts:
        extend(torch.tensor([ids]), None, tokens)
    return {"rate": sum(map(len, prompts)) / (time.perf_counter() - started)}


def score(prompts: list[list[int]]) -> dict:
    started, nats = time.perf_counter(), []
    for ids in torch.tensor(prompts):
        hidden = model.base_model(ids[None], use_cache=False).last_hidden_state[0, :-1]
        for part, targets in zip(hidden.split(512), ids[1:].split(512), strict=True):
            logits = model.lm_head(part).float()
            nats.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    rate = sum(map(len, prompts)) / (time.perf_counter() - started)
    return {"rate": rate, "loss": torch.cat(nats).mean().item()}


serve(f"{transformers.__version__} on torch {torch.__version__}", decode, prefill, score)
