"""Ropewalk's side of benchmark_inference.py."""

import time

import numpy as np
from serving import SETTINGS, serve

import llm
from llm.evaluate.scoring import score as scores_of
from llm.evaluate.windows import Window

model = llm.load(SETTINGS.pop("model"), **SETTINGS.pop("load", {}))
if SETTINGS.get("draft", "ngram") != "ngram":
    SETTINGS["draft"] = draft = llm.load(SETTINGS["draft"])
    if SETTINGS.pop("scrambled", False):
        draft.weights["decoder"]["final_norm"]["scale"] *= -1


def decode(prompts: list[list[int]], tokens: int) -> dict:
    results = model.generate(prompts, max_new_tokens=tokens, temperature=0, **SETTINGS)
    if min(len(each.token_ids) for each in results) < tokens // 2:
        raise RuntimeError("a text ended too early to be timed; take another")
    return {"rate": results.decode_tokens_per_second, "accepted": results.acceptance_rate}


def prefill(prompts: list[list[int]], tokens: int) -> dict:
    """Everything from the call to the last token."""
    started = time.perf_counter()
    model.generate(prompts, max_new_tokens=tokens, temperature=0)
    return {"rate": sum(map(len, prompts)) / (time.perf_counter() - started)}


def score(prompts: list[list[int]]) -> dict:
    scores = scores_of(model, [Window(np.array(ids), 1) for ids in prompts])
    return {"rate": sum(map(len, prompts)) / scores.seconds, "loss": np.mean(scores.nats)}


serve(model.transformer.execution.dtype, decode, prefill, score)
