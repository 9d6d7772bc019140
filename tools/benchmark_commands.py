"""Times each command as a whole process, and shows how time and memory grow with the input.

Give it a long text. Every run starts with an empty cache, so compilation is included.
"""

import argparse
import itertools
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

from benchmark_convert import measure

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUN = """
run_dir: run
data: {train: sample.txt}
tokenizer: tokenizer.model
model: {width: 40, layers: 1, heads: 2}
train: {steps: 20, batch_size: 2, seq_len: 50}
"""
ONCE = [
    "--help",
    "tokenizer train sample.txt --vocab-size 1000",
    "train run.yaml",
    "launch --processes 2 run.yaml run_dir=two",
    "convert run exported --to hf",
    "quantize run small",
    "eval sweep run --text sample.txt",
    "eval search run --text sample.txt --held-out other.txt --length 200",
    "eval passkey run --lengths 500",
    "plan run.yaml --devices 2",
    f"plan {SMALL} --devices 4096",
    f"inspect {SMALL} --text Hello",
    f"inspect {SMALL} --text Hello --output inside --layer 0",
    f"generate {SMALL} --prompt Hello --max-new-tokens 20",
    "scaling fit runs.csv",
]
GROWING = {
    "one file of {n}00 MB": "data prepare run.yaml run_dir=none data.train=huge{n}.txt",
    "{n},000 files": "data prepare run.yaml run_dir=none data.train=files{n}",
    "{n}00,000 tiny documents in a JSON array": "data prepare run.yaml run_dir=none "
    "data.train=tiny{n}.json",
    "a tokenizer for that array": "tokenizer train tiny{n}.json --output {n}.model",
    "{n},000 steps": "train run.yaml run_dir=steps{n} train.steps={n}000",
    "perplexity of {n} x 3 MB": "eval perplexity run scored{n}.txt --length 50",
}


def write_inputs(text: str) -> None:
    Path("run.yaml").write_text(RUN)
    Path("sample.txt").write_text(text[:500_000], "utf-8")
    Path("other.txt").write_text(text[-100_000:], "utf-8")
    sizes = itertools.product([1e6, 1e7, 1e8], [1e8, 1e9, 1e10, 1e11])
    rows = "".join(f"{n},{d},{1.7 + 400 / n**0.34 + 400 / d**0.28}\n" for n, d in sizes)
    Path("runs.csv").write_text("parameters,tokens,loss\n" + rows)
    lines = [line for line in text.splitlines() if line.strip()]
    for n in (1, 10):
        for name, size in {f"huge{n}.txt": n * 10**8, f"scored{n}.txt": 3 * n * 10**6}.items():
            with open(name, "w", encoding="utf-8") as file:
                file.writelines(text[: size - start] for start in range(0, size, len(text)))
        Path(f"files{n}").mkdir()
        for number in range(1000 * n):
            Path(f"files{n}/{number}.txt").write_text(text[20 * number :][:2000], "utf-8")
        with open(f"tiny{n}.json", "w") as file:
            some = itertools.islice(itertools.cycle(lines), 100_000 * n)
            file.writelines("[,"[k > 0] + json.dumps({"text": x[:30]}) for k, x in enumerate(some))
            file.write("]")


def timed(arguments: str) -> str:
    with tempfile.TemporaryDirectory(dir=".") as cache:
        command = ["env", f"ROPEWALK_CACHE={cache}", sys.executable, "-m", "llm"]
        return "{:7.2f} s {:5.2f} GB".format(*measure([*command, *shlex.split(arguments)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text.read_text("utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_inputs(text)
        for arguments in ONCE:
            print(timed(arguments), arguments, flush=True)
        for (name, arguments), n in itertools.product(GROWING.items(), (1, 10)):
            print(timed(arguments.format(n=n)), name.format(n=n), flush=True)


if __name__ == "__main__":
    main()
