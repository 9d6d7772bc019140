"""Benchmark worker that times Ropewalk at its default settings, input pipeline included.

It prints a RESULT line once warm, then one for each step count read from stdin.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers

import llm
from llm import hardware
from llm.data.batches import prefetched
from llm.model.cost import training_flops
from llm.ops import trust
from llm.training.feeding import to_devices
from llm.training.job import prepare


def write_run(workload: dict[str, Any], folder: Path) -> Path:
    """Random ids as one document, so that attention skips no more than the peers' does."""
    size = workload["vocab_size"]
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(size, size=1 << 22))
    words = tokenizers.models.WordLevel({str(n): n for n in range(size)}, "0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    shape = ("width", "layers", "heads", "kv_heads", "head_size", "ffn_width")
    run = {
        "run_dir": str(folder / "run"),
        "data": {"train": str(folder / "ids.npy")},
        "tokenizer": str(folder),
        "model": {key: workload[key] for key in shape},
        "optimizer": "adamw",  # as the peers have
        "train": {key: workload[key] for key in ("batch_size", "seq_len")},
    }
    if workload["experts"]:
        run["model"]["experts"] = {"count": workload["experts"], "active": workload["active"]}
    (folder / "run.yaml").write_text(json.dumps(run))
    return folder / "run.yaml"


def main(workload: dict[str, Any], folder: Path) -> None:
    job = prepare(llm.load_config(write_run(workload, folder), workload["overrides"]))
    trainer, batches = job.plan.trainer, prefetched(job.batches)
    peak = hardware.peak_flops(trainer.model.execution.dtype)
    jax.set_mesh(job.plan.mesh)
    state = job.initial_state()
    start = time.perf_counter()
    step = trainer.compile(state, to_devices(job.batches[0]))
    compile_seconds = time.perf_counter() - start

    def run(steps: int) -> float:
        nonlocal state
        start = time.perf_counter()
        for _ in range(steps):
            state, _ = step(state, to_devices(next(batches)), 1e-3)
        jax.block_until_ready(state)
        return time.perf_counter() - start

    run(2)
    start = time.perf_counter()
    for n in range(20):  # with no prefetching to hide it
        jax.block_until_ready(to_devices(job.batches[n]))
    report(
        input_seconds=(time.perf_counter() - start) / 20,
        compile_seconds=compile_seconds,
        parameters=sum(leaf.size for leaf in jax.tree.leaves(state.params)),
        version=" FAILED ".join([f"jax {jax.__version__}, {job.plan}", *trust.failures()]),
        peak_tokens_per_second=peak
        / training_flops(trainer.model.config, job.batches[0].row_shape)
        * workload["seq_len"],
    )
    for line in sys.stdin:
        report(seconds=run(int(line)))


def report(**result: object) -> None:
    print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROPEWALK_CACHE"] = scratch  # so that compilation is timed cold
        main(json.loads(sys.argv[1]), Path(scratch))
