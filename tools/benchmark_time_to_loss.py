"""Times Ropewalk's default recipe to the held-out loss that transformers reaches in a given time.

Both train the same model on the same batches. Each clock starts with the process, and nothing is
compiled beforehand. The peer's best run sets the loss. Ropewalk then trains for more and more
steps, each time afresh, until it ends below that loss.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_train import KEEP_MEMORY, KEYS, WORKERS, WORKLOADS, Worker
from matplotlib.figure import Figure

import llm
from llm.training.config import RunConfig
from llm.training.job import prepare, prepare_data

WORKLOAD = dict(zip(KEYS, WORKLOADS["dense"], strict=True))
STEP_TOKENS = WORKLOAD["batch_size"] * WORKLOAD["seq_len"]
type Run = dict[str, Any]
"""With `seconds`, and a `curve` of [seconds, tokens, held-out loss]."""


def write_inputs(train: str, valid: str, folder: Path, steps: int) -> None:
    """Each split becomes one document, since the peer is slower on packed rows."""
    run = {"run_dir": str(folder / "run"), "data": {"train": train, "valid": valid}}
    vocabulary = {"tokenizer": {"vocab_size": WORKLOAD["vocab_size"]}}
    corpus = prepare_data(RunConfig.parse(run | vocabulary))
    (folder / "tokenizer.model").write_bytes(corpus.tokenizer.content)
    for name, store in {"train": corpus.train[0][0], "valid": corpus.valid}.items():
        whole_rows = store.tokens - store.tokens % WORKLOAD["seq_len"]
        np.save(folder / f"{name}.npy", store.read(np.arange(whole_rows))[0])
        run["data"][name] = str(folder / f"{name}.npy")
    run |= {
        "tokenizer": str(folder / "tokenizer.model"),
        "model": {key: WORKLOAD[key] for key in KEYS[:6]},
        "train": {key: WORKLOAD[key] for key in ("batch_size", "seq_len")},
        "validation": {"batches": 8},
    }
    (folder / "run.yaml").write_text(json.dumps(run))
    job = prepare(llm.load_config(folder / "run.yaml"))

    def rows(batches: Any) -> np.ndarray:
        return np.stack([np.hstack([b.tokens.ids, b.targets[:, -1:]]) for b in batches])

    held_out = np.concatenate(rows(job.validation))
    np.savez(folder / "rows.npz", train=rows(job.batches[:steps]), valid=held_out)


def run_peer(args: argparse.Namespace, folder: Path, rate: float) -> Run:
    cold = f"TORCHINDUCTOR_CACHE_DIR={tempfile.mkdtemp(dir=folder)}"
    python, script = args.peers / "torch/bin/python", WORKERS / "transformers_to_loss.py"
    job = WORKLOAD | {"compile": True, "micro_batch_size": args.torch_micro_batch}
    job |= {"rows": str(folder / "rows.npz"), "learning_rate": rate, "seconds": 60 * args.minutes}
    worker = Worker(["env", cold, *KEEP_MEMORY, python, script], job | {"started": time.time()})
    worker.close()
    return worker.facts | {"learning_rate": rate}


def run_ours(folder: Path, steps: int) -> Run:
    """The whole command is on the clock, with its validations and its checkpoint."""
    scratch = Path(tempfile.mkdtemp(dir=folder))
    changes = f"run_dir={scratch}/run", f"train.steps={steps}", f"validation.every={-(-steps // 5)}"
    command = [sys.executable, "-m", "llm", "train", folder / "run.yaml", *changes]
    started, times, metrics = time.time(), [], scratch / "run/metrics.jsonl"
    cold = os.environ | {"ROPEWALK_CACHE": f"{scratch}/cache"}
    process = subprocess.Popen(command, env=cold, stdout=sys.stderr)
    while process.poll() is None:
        time.sleep(0.25)
        written = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        times += [time.time() - started] * (written - len(times))
    if process.returncode:
        sys.exit("training failed")
    rows = zip(times, map(json.loads, metrics.read_text().splitlines()), strict=True)
    curve = [[t, r["step"] * STEP_TOKENS, r["valid_loss"]] for t, r in rows if "valid_loss" in r]
    return {"curve": curve, "seconds": time.time() - started, "first_step_seconds": times[0]}


def plot(ours: Run, peer: Run, path: Path) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    theirs = f"transformers, torch.compile, AdamW at {peer['learning_rate']:g}"
    for label, run in {"Ropewalk, defaults": ours, theirs: peer}.items():
        seconds, tokens, losses = np.array(run["curve"]).T
        for axes, x in zip(panels, (seconds / 60, tokens / 1e6), strict=True):
            axes.plot(x, losses, "o-", label=label)
    for axes, name in zip(panels, ("minutes since the start", "million tokens"), strict=True):
        axes.axhline(peer["curve"][-1][2], color="grey", linestyle=":")
        axes.set(xlabel=name, xlim=(0, None))
    panels[0].set(ylabel="held-out loss")
    panels[1].legend()
    figure.savefig(path)


def summary(run: Run) -> str:
    _, tokens, loss = run["curve"][-1]
    first = f"the first step done after {run['first_step_seconds']:.0f} s"
    return f"loss {loss:.4f} after {tokens:,} tokens and {run['seconds']:.0f} s, {first}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a file, folder or glob")
    parser.add_argument("valid")
    parser.add_argument("--peers", type=Path, default=Path(".peers"))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[1.4e-3, 2.8e-3, 5.6e-3])
    parser.add_argument("--torch-micro-batch", type=int, default=2)
    parser.add_argument("--steps", type=int, nargs="+", default=range(100, 1001, 20))
    parser.add_argument("--plot", type=Path, default=Path("time_to_loss.png"))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(args.train, args.valid, folder := Path(scratch), round(500 * args.minutes))
        peers = []
        for rate in args.learning_rates:
            peers.append(run_peer(args, folder, rate))
            print(f"transformers at {rate:g}: {summary(peers[-1])}", flush=True)
        peer = min(peers, key=lambda run: run["curve"][-1][2])
        for steps in args.steps:
            ours = run_ours(folder, steps)
            print(f"ropewalk: {summary(ours)}", flush=True)
            if ours["curve"][-1][2] <= peer["curve"][-1][2]:
                break
        else:
            sys.exit("the peer's loss was not reached; give more --steps")
    plot(ours, peer, args.plot)
    ratio, fewer = peer["seconds"] / ours["seconds"], peer["curve"][-1][1] / ours["curve"][-1][1]
    print(f"ratio {ratio:.2f}: token factor {fewer:.2f}, speed factor {ratio / fewer:.2f}")


if __name__ == "__main__":
    main()
