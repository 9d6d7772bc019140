"""Worker of benchmark_post_training.py: `llm.train` at its default settings."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from serving import SETTINGS, Turns

import llm
from llm.tokens import Batch
from llm.training.loop import _Loop

stage, launch = SETTINGS["stage"], _Loop._launch
turns = Turns(f"jax {jax.__version__}")


def examples(batch: Batch) -> int:
    if stage == "grpo":
        return SETTINGS["examples"]
    if stage == "dpo":
        return int((batch.extras["reply"].max(1) + 1).sum()) // 2
    return int(batch.tokens.segments.max(1).sum())


def launch_and_wait(loop: _Loop, step: int, batches: Iterator) -> Callable:
    row = launch(loop, step, itertools.repeat(batch := next(batches)))()
    jax.block_until_ready(loop.state)
    turns.after_step(examples(batch))
    return lambda: row


_Loop._launch = launch_and_wait
run = {
    "run_dir": SETTINGS["folder"],
    "init_from": SETTINGS["model"],
    "data": {"train": SETTINGS["data"]},
    "objective": {"type": stage},
    "optimizer": {"learning_rate": 1e-8},
    "train": {"batch_size": 8, "seq_len": 256 if stage == "dpo" else 512},
    "checkpoint": {"every": 1000},
}
if stage == "grpo":
    run["objective"]["max_new_tokens"] = SETTINGS["max_new_tokens"]
    run["train"]["batch_size"] = SETTINGS["examples"]
(path := Path(SETTINGS["folder"] + ".yaml")).write_text(json.dumps(run))
llm.train(llm.load_config(path, SETTINGS["overrides"]))
