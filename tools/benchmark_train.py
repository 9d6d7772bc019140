"""Times training beside transformers with torch.compile and beside MaxText.

Every contender stays warm in its own process, and they take turns, since a shared machine's speed
drifts. A ratio is the median over the rounds. `make peers` installs the peers.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

WORKERS = Path(__file__).parent / "peers"
KEYS = ("width", "layers", "heads", "kv_heads", "head_size", "ffn_width", "vocab_size")
KEYS += ("batch_size", "seq_len", "experts", "active")
WORKLOADS = {
    "dense": (384, 6, 6, 2, 64, 1024, 8192, 8, 512, 0, 0),
    "moe": (384, 6, 6, 2, 64, 512, 8192, 8, 512, 16, 2),
    "1b": (2048, 20, 16, 4, 128, 7168, 32768, 32, 4096, 0, 0),
    "2b-moe": (2048, 12, 16, 4, 128, 3584, 32768, 32, 4096, 8, 2),
}
# What Ropewalk sets for itself. The peers gain from it too, so they are timed both ways.
KEEP_MEMORY = ["MALLOC_ARENA_MAX=1", "MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=1099511627776"]


class Worker:
    def __init__(self, command: list[Any], workload: dict[str, Any]) -> None:
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, json.dumps(workload)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
        )
        self.facts = self.read()
        self.seconds: list[float] = []

    def read(self) -> dict[str, Any]:
        for line in self.process.stdout:
            if line.startswith("RESULT "):
                return json.loads(line.removeprefix("RESULT "))
        self.errors.seek(0)
        sys.exit(f"a worker failed:\n{self.errors.read()[-3000:]}")

    def ask(self, request: Any) -> dict[str, Any]:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self.read()

    def time(self, steps: int) -> None:
        self.seconds.append(self.ask(steps)["seconds"] / steps)

    def close(self) -> None:
        self.process.communicate()


def contenders(args: argparse.Namespace, experts: bool) -> dict[str, tuple[list[Any], dict]]:
    """Each one's command and settings."""
    found = {"ropewalk": ([sys.executable, WORKERS / "ropewalk_train.py"], {})}
    if not args.peers:
        return found
    torch = [args.peers / "torch/bin/python", WORKERS / "transformers_train.py"]
    # MaxText looks for cloud services unless it has no network.
    maxtext = ["unshare", "-rn", args.peers / "maxtext/bin/python", WORKERS / "maxtext_train.py"]
    peers = {}
    for micro in args.torch_micro_batch or ([4, 8] if experts else [2, 4]):
        settings = {"micro_batch_size": micro, "compile": True}
        peers[f"torch.compile, micro-batch {micro}"] = torch, settings
    peers["MaxText, micro-batch 1"] = maxtext, {"micro_batch_size": 1}
    if experts:
        peers["transformers, micro-batch 8"] = torch, {"micro_batch_size": 8, "compile": False}
        settings = {"micro_batch_size": 1, "options": {"sparse_matmul": False}}
        peers["MaxText, dense experts"] = maxtext, settings
    else:  # those with experts are too large to keep twice
        found |= peers
    for label, (command, settings) in peers.items():
        found[f"{label}, tuned malloc"] = ["env", *KEEP_MEMORY, *command], settings
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for Ropewalk's run file, as key=value")
    parser.add_argument("--workload", choices=WORKLOADS, help="dense on a CPU, otherwise 1b")
    parser.add_argument("--peers", type=Path, help="the folder of the peers' environments")
    parser.add_argument("--torch-micro-batch", type=int, nargs="+")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=3, help="in each turn")
    for key in KEYS:
        parser.add_argument(f"--{key.replace('_', '-')}", type=int)
    args = parser.parse_args()
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    name = args.workload or ("dense" if b"cpu" in subprocess.check_output(probe) else "1b")
    sizes = zip(KEYS, WORKLOADS[name], strict=True)
    workload = {key: getattr(args, key) or size for key, size in sizes}
    print(workload)

    with contextlib.ExitStack() as stack:
        workers = {}
        for label, (command, settings) in contenders(args, bool(workload["experts"])).items():
            print(f"starting {label}", file=sys.stderr)
            job = workload | settings | {"overrides": args.overrides}
            workers[label] = stack.enter_context(contextlib.closing(Worker(command, job)))
        for _ in range(args.rounds):
            for worker in workers.values():
                worker.time(args.steps)

    tokens, ours = workload["batch_size"] * workload["seq_len"], workers["ropewalk"]
    for label, worker in workers.items():
        ratios = [a / b for a, b in zip(worker.seconds, ours.seconds, strict=True)]
        print(
            f"{label:43} {tokens / statistics.median(worker.seconds):9,.0f} tokens/s  "
            f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})  "
            f"compile {worker.facts['compile_seconds']:.1f} s  "
            f"{worker.facts['parameters']:,} parameters  {worker.facts['version']}"
        )
    step = statistics.median(ours.seconds)
    print(f"utilisation {tokens / step / ours.facts['peak_tokens_per_second']:.1%}")
    print(f"input pipeline {ours.facts['input_seconds'] / step:.2%} of a step")


if __name__ == "__main__":
    main()
