"""Times library calls on uneven inputs beside transformers, in turns. Give it a long text."""

import argparse
import contextlib
import random
import statistics
import sys
from pathlib import Path

from benchmark_train import KEEP_MEMORY, WORKERS, Worker


def cases(text: str) -> dict[str, tuple[str, list[str], int]]:
    """Each one's model, texts and new tokens."""
    draw, text = random.Random(0), " ".join(text.split())

    def cut(*lengths: int) -> list[str]:
        return [text[(start := draw.randrange(len(text) - n)) : start + n] for n in lengths]

    uneven = cut(*(min(2000, int(draw.lognormvariate(4.5, 0.9)) + 5) for _ in range(200)))
    english = ["translate English to German: " + each for each in cut(*range(40, 280, 10))]
    t5, small = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
    return {
        "BERT embeds 200 uneven texts": ("google-bert/bert-base-uncased", uneven, 0),
        "BERT embeds one short text": ("google-bert/bert-base-uncased", cut(60), 0),
        "T5 translates 24 sentences": (t5, english, 32),
        "T5 summarises one text": (t5, ["summarize: " + cut(1400)[0]], 32),
        "SmolLM2 continues 31 short prompts and a long one": (small, cut(*[50] * 31, 9000), 16),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--peers", type=Path, default=Path(".peers"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of the cases' names")
    args = parser.parse_args()
    pythons = [sys.executable], ["env", *KEEP_MEMORY, args.peers / "torch/bin/python"]
    with contextlib.ExitStack() as stack:
        workers = []
        for python in pythons:
            workers.append(Worker([*python, WORKERS / "odd_inputs.py"], {"ours": not workers}))
            stack.callback(workers[-1].close)
        for label, (name, texts, tokens) in cases(args.text.read_text("utf-8")).items():
            if args.only not in label:
                continue
            request = {"work": "run", "name": name, "texts": texts, "tokens": tokens}
            first, *rounds = (
                [each.ask(request)["seconds"] for each in workers] for _ in range(args.rounds + 1)
            )
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(b / a for a, b in rounds)
            times = f"{ours:.3f} s (first {first[0]:.1f}), transformers {theirs:.3f} s"
            print(f"{label}: {times}, ratio {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
