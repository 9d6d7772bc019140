"""Compares the planner's memory with the compiler's, on random jobs compiled for H100s.

python tools/check_planner.py --jobs 12 --seed 0     (needs the `compile` extra, and no GPU)
"""

import argparse
import os
import random

os.environ["JAX_PLATFORMS"] = "cpu"

from llm.accelerators import ACCELERATORS
from llm.planning.search import Option, Wishes, rank
from llm.training.config import RunConfig
from llm.training.execution import work_of
from llm.training.rehearsal import rehearse


def random_job(seed: int, experts: bool) -> tuple[RunConfig, Option]:
    """Every second one is the planner's own choice, and the others any strategy that fits."""
    draw = random.Random(seed).choice
    while True:
        width, devices = draw([1024, 2048, 3072, 4096, 5120, 8192]), draw([1, 8, 16, 64, 128])
        heads = width // draw([64, 128])
        model = {
            "width": width,
            "layers": draw([12, 16, 24, 32, 48]),
            "heads": heads,
            "kv_heads": draw([heads, 8, 4]),
            "ffn_width": int(width * draw([2.75, 3.5, 4])),
            "vocab_size": draw([32000, 50304, 128256]),
            "tie_embeddings": draw([True, False]),
        }
        if experts:
            count, active, part = draw([(8, 2, 1), (16, 2, 2), (64, 8, 8)])
            model["experts"] = {
                "count": count,
                "active": active,
                "width": model["ffn_width"] // part,
            }
        length = draw([2048, 4096, 8192, 32768])
        train = {"batch_size": devices * draw([1, 2, 8]), "seq_len": length}
        config = RunConfig.parse(
            {"run_dir": "-", "data": {"train": "-"}, "model": model, "train": train}
            | {"optimizer": "adamw"}
        )
        options = rank(
            work_of(config, config.model, "bfloat16"), ACCELERATORS["h100"], devices, Wishes()
        )
        if fitting := [option for option in options[:100] if option.fits]:
            return config, draw(fitting) if seed % 2 else fitting[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--experts", action="store_true")
    arguments = parser.parse_args()
    print(
        "| Width x layers, vocabulary | Batch | Strategy | Planner, GiB | Compiler, GiB | Error |"
    )
    print("|---|---|---|---|---|---|")
    for seed in range(arguments.seed, arguments.seed + arguments.jobs):
        config, option = random_job(seed, arguments.experts)
        model, train, planned = config.model, config.train, option.memory.total
        compiled = rehearse(config, model, "bfloat16", option.strategy).memory
        print(
            f"| {model.width} x {model.layers}, {model.vocab_size} | {train.batch_size} x "
            f"{train.seq_len} | {option.strategy} | {planned / 2**30:.1f} | "
            f"{compiled / 2**30:.1f} | {planned / compiled - 1:+.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
