"""Writes sums and differences of numbers below 50, with their answers, for configs/grpo.yaml."""

import argparse
import itertools
import json
from pathlib import Path


def problems() -> list[dict[str, str | int]]:
    pairs = list(itertools.product(range(1, 50), repeat=2))
    sums = [(f"{a} + {b}", a + b) for a, b in pairs]
    differences = [(f"{a} - {b}", a - b) for a, b in pairs if a > b]
    return [{"question": f"What is {text}?", "answer": n} for text, n in sums + differences]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("".join(json.dumps(row) + "\n" for row in problems()))
