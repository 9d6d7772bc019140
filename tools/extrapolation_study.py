"""Trains small models at a short length, and scores them at up to eight times that.

python tools/extrapolation_study.py books/*.txt --held-out a.txt b.txt

It prints a table and draws a picture. Run again, it goes on where it stopped.
"""

import argparse
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import llm
from llm.evaluate.plots import draw_losses
from llm.training.config import RunConfig

LENGTH, FACTOR = 128, 4
LENGTHS = [LENGTH * n for n in (1, 2, 4, 8)]
TOKENS = 4096  # in a step
OPTIMIZER = {"type": "muon", "table_factor": 1, "momentum": 0.95, "weight_decay": 0.1}
OPTIMIZER |= {"schedule": {"decay_fraction": 0.2, "final_fraction": 0.1}}
SCALINGS = {"PI": "linear", "NTK": "ntk", "YaRN": "yarn"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", nargs="+")
    parser.add_argument("--held-out", nargs="+", required=True)
    parser.add_argument("--folder", type=Path, default=Path("runs/study"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tuning-steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    def trained(name: str, length: int, steps: int, rate: float, **more: Any) -> llm.Model:
        settings = {
            "run_dir": str(args.folder / name),
            "data": {"train": args.books, "valid": args.held_out},
            "optimizer": OPTIMIZER | {"learning_rate": rate},
            "train": {"steps": steps, "batch_size": TOKENS // length, "seq_len": length},
            "validation": {"every": steps, "batches": 1},
            "seed": args.seed,
        }
        return llm.load(llm.train(RunConfig.parse(settings | more)).checkpoint)

    def from_nothing(position: str, **more: Any) -> llm.Model:
        shape = {"width": 128, "layers": 4, "heads": 2, "ffn_width": 384, "position": position}
        return trained(
            position, LENGTH, args.steps, 5e-3, model=shape | more, tokenizer={"vocab_size": 2048}
        )

    def tuned(kind: str) -> llm.Model:
        start = {"init_from": str(args.folder / "rope"), "rope": {"type": kind, "factor": FACTOR}}
        return trained(f"tuned-{kind}", FACTOR * LENGTH, args.tuning_steps, 5e-4, **start)

    rope = from_nothing("rope")
    # Unscaled, the sinusoids would drown the embeddings.
    sinusoidal = from_nothing("sinusoidal", embedding_scale=128**0.5)
    panels = {
        "Positions": {"sinusoidal": sinusoidal, "ALiBi": from_nothing("alibi"), "RoPE": rope},
        f"RoPE scaled x{FACTOR}": {
            name: rope.rescaled(kind, FACTOR) for name, kind in SCALINGS.items()
        },
        "RoPE scaled x8": {name: rope.rescaled(kind, 8) for name, kind in SCALINGS.items()},
        f"Scaled x{FACTOR} and fine-tuned at {FACTOR * LENGTH}": {
            name: tuned(kind) for name, kind in (SCALINGS | {"unscaled": "none"}).items()
        },
    }
    figure = Figure((12, 6.5), layout="constrained")
    print("| | | " + " | ".join(f"{n:,}" for n in LENGTHS) + " |\n|" + "---|" * 6)
    for axes, (title, models) in zip(
        figure.subplots(2, 2, sharey=True).flat, panels.items(), strict=True
    ):
        curves = {}
        for name, model in models.items():
            results = llm.retrieval(
                model, "perplexity", LENGTHS, text=args.held_out, max_windows=64
            )["results"]
            print(f"| {title} | {name} | " + " | ".join(f"{r['loss']:.3f}" for r in results) + " |")
            curves[name] = results[-1]["by_position"]
        draw_losses(axes, curves, LENGTH)
        axes.set_title(title)
    figure.savefig(args.folder / "study.png", dpi=90)


if __name__ == "__main__":
    main()
