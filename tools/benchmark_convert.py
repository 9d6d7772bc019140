"""Times conversion both ways, with its peak memory, beside transformers' load and save.

Each figure is a whole process, start-up included, and the contenders take turns. The same model
cut to a quarter of its layers shows whether the peak grows with depth.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

TRANSFORMERS = """
import sys, transformers
source, destination = sys.argv[1:]
transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(destination)
transformers.AutoTokenizer.from_pretrained(source).save_pretrained(destination)
"""


def measure(command: list[Any], destination: Path | None = None) -> tuple[float, float]:
    """Seconds until the result is on disk, and the peak of resident memory in GB."""
    if destination:
        shutil.rmtree(destination, ignore_errors=True)
        command = [*command, destination]
    os.sync()
    start, quiet = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen(command, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    os.sync()  # Ropewalk does this itself, before it reports success
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def write_models(name: str, scratch: Path) -> None:
    from llm.checkpoint.sources import open_source
    from llm.checkpoint.tensors import open_safetensors, write_safetensors

    source, cut = open_source(name).folder, scratch / "quarter"
    (scratch / "whole").symlink_to(source.absolute())
    shutil.copytree(source, cut, ignore=shutil.ignore_patterns("model*"))
    config = json.loads((cut / "config.json").read_text())
    layers = config["num_hidden_layers"] = config["num_hidden_layers"] // 4
    (cut / "config.json").write_text(json.dumps(config))
    kept = {
        key: tensor
        for file in source.glob("model*.safetensors")
        for key, tensor in open_safetensors(file).items()
        if not (layer := re.search(r"layers\.(\d+)", key)) or int(layer[1]) < layers
    }
    write_safetensors(cut / "model.safetensors", kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--peers", type=Path, help="the folder of the peers' environments")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, convert = Path(folder), [sys.executable, "-m", "llm", "convert"]
        # In another process, since a child's peak starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_models, args.model, scratch).result()
        jobs = {}
        for size in ("whole", "quarter"):
            jobs[f"import, {size}"] = [*convert, scratch / size], scratch / "ours"
            jobs[f"export, {size}"] = [*convert, "--to=hf", scratch / "ours"], scratch / "hf"
        if args.peers:
            python = args.peers / "torch/bin/python"
            jobs["transformers"] = [python, "-c", TRANSFORMERS, scratch / "whole"], scratch / "hf"
        rounds = [{name: measure(*job) for name, job in jobs.items()} for _ in range(args.rounds)]
    for name in jobs:
        seconds, peaks = zip(*(each[name] for each in rounds), strict=True)
        spread = f"({min(seconds):.1f}-{max(seconds):.1f})"
        print(f"{name:16} {statistics.median(seconds):5.1f} s {spread}  peak {max(peaks):.2f} GB")


if __name__ == "__main__":
    main()
