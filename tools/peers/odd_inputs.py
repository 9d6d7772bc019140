"""Benchmark worker for library calls on uneven inputs, in Ropewalk or in transformers."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

from precision import DTYPE
from serving import SETTINGS, serve

SORTED_BATCH = 32  # the peer sorts its texts by length, as sentence-transformers does


@functools.cache
def ours(name: str, tokens: int) -> Callable[[list[str]], object]:
    import llm

    model = llm.load(name)
    if not tokens:
        return functools.partial(model.embed, truncate=True)

    def generate(texts: list[str]) -> int:
        return sum(
            len(r.token_ids) for r in model.generate(texts, max_new_tokens=tokens, temperature=0)
        )

    return generate


@functools.cache
def theirs(name: str, tokens: int) -> Callable[[list[str]], object]:
    import torch
    import transformers as hf

    kind = hf.AutoModelForSeq2SeqLM if "t5" in name else hf.AutoModelForCausalLM
    model = (kind if tokens else hf.AutoModel).from_pretrained(name, dtype=DTYPE)
    side = "left" if tokens and "t5" not in name else "right"
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=side)

    @torch.inference_mode()
    def call(texts: list[str]) -> None:
        # A text that is far longer than the others gets a batch of its own.
        for _, alike in itertools.groupby(sorted(texts, key=len), lambda text: len(text) > 1000):
            for some in itertools.batched(alike, SORTED_BATCH, strict=False):
                inputs = tokenizer(list(some), padding=True, truncation=True, return_tensors="pt")
                if tokens:
                    model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
                else:
                    model(**inputs)

    return call


def run(name: str, texts: list[str], tokens: int) -> dict[str, Any]:
    call = (ours if SETTINGS["ours"] else theirs)(name, tokens)
    started = time.perf_counter()
    call(texts)
    return {"seconds": time.perf_counter() - started}


serve("", run)
