"""Times decoding, prefill and scoring beside transformers and a natively built llama.cpp.

python tools/benchmark_inference.py book.txt --peers .peers [--only decode prefill]

Every contender stays warm in its own process, and they take turns. A ratio is Ropewalk's rate over
the contender's, as the median of the rounds.
"""

import argparse
import contextlib
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmark_train import KEEP_MEMORY, WORKERS, Worker
from peers.precision import DTYPE

from llm.checkpoint.sources import architecture
from llm.data.tokenizer import load_tokenizer
from llm.evaluate.suite import Suite

SMALL = "HuggingFaceTB/SmolLM2-135M"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GROUPS = (
    "start",
    "decode",
    "prefill",
    "score",
    "score-long",
    "needles",
    "experts",
    "speculation",
    "perplexity",
)


class Race(NamedTuple):
    name: str
    request: dict[str, Any]
    contenders: dict[str, tuple[str, dict[str, Any]]]
    """The worker and the settings of each. The first is the one that the others are compared to."""
    timed: bool = True


def races(group: str, model: str, text: str) -> Iterator[Race]:
    model = MOE if group == "experts" else model
    tokenizer = load_tokenizer(model)
    ids = tokenizer.encode(text)

    def cut(rows: int, length: int) -> list[list[int]]:
        return [ids[n * length : (n + 1) * length] for n in range(rows)]

    def ours(**settings: Any) -> tuple[str, dict[str, Any]]:
        return "ropewalk", {"model": model, **settings}

    def llama(kind: str, flash: bool = True) -> dict[str, tuple]:
        label = f"llama.cpp {kind}" + ", no flash attention" * (not flash)
        return {label: ("llama_cpp", {"model": model, "type": kind, "flash": flash})}

    def transformers(dtype: str) -> dict[str, tuple]:
        load = {"dtype": dtype}
        if group == "experts":  # its default can be many times slower
            load["experts_implementation"] = "grouped_mm"
        return {f"transformers {dtype}": ("transformers", {"model": model, "load": load})}

    plain = {"ropewalk": ours()} | transformers(DTYPE)
    if group in ("decode", "experts"):  # even emulated, fewer bytes may be faster here
        plain |= transformers("bfloat16")
    small = {f"ropewalk {kind}": ours(load={"quantize": kind}) for kind in ("int8", "int4")}
    peers = llama("BF16") | llama("BF16", False) | llama("Q8_0") | llama("Q4_0")
    if group == "decode":
        for rows, length in [(1, 16), (16, 16), (1, 2048)]:
            request = {"work": "decode", "prompts": cut(rows, length), "tokens": 48}
            yield Race(
                f"decode, {rows} x {length}",
                request,
                plain | (small | peers if length == 16 else llama("BF16")),
            )
    elif group == "prefill":
        for length in (512, 4096):
            request = {"work": "prefill", "prompts": cut(1, length), "tokens": 1}
            yield Race(
                f"prefill {length}", request, plain | (peers if length == 512 else llama("BF16"))
            )
    elif group in ("score", "score-long"):
        length = 4096 if group == "score" else 16384
        yield Race(f"score {length}", {"work": "score", "prompts": cut(1, length)}, plain)
    elif group == "needles":
        suite = Suite(tasks="needle", lengths=2048, samples=1)
        prompts = [ids for ids, _ in suite.trials(tokenizer, architecture(model))[0].inputs()]
        yield Race(
            "5 needles in 2048", {"work": "prefill", "prompts": prompts, "tokens": 16}, plain
        )
    elif group == "experts":
        request = {"work": "decode", "prompts": cut(1, 16), "tokens": 24}
        yield Race("decode, experts", request, plain | {"ropewalk int8": small["ropewalk int8"]})
        yield Race("decode, experts, 8 rows", request | {"prompts": cut(8, 16)}, plain)
    elif group == "speculation":
        passage = " ".join(tokenizer.decode(ids[2000:2200]).split())
        # So small a model copies exactly only a paragraph that it has seen twice.
        for name, shown in {"copying": 2, "copying loosely": 1}.items():
            prompt = tokenizer.encode(f"{passage}\n\nExact copy:\n" * shown + passage[:40])
            request = {"work": "decode", "prompts": [prompt], "tokens": 160}
            yield Race(name, request, {"n-grams": ours(draft="ngram"), "plain": ours()})
        useless = {"useless draft": ours(draft=model, scrambled=True), "plain": ours()}
        yield Race("a draft that is always wrong", request, useless)
    elif group == "perplexity":
        contenders = {"ropewalk": ours()} | small | llama("BF16") | llama("Q8_0") | llama("Q4_0")
        yield Race(
            "perplexity", {"work": "score", "prompts": cut(32, 512)}, contenders, timed=False
        )


def run(race: Race, workers: dict[str, Worker], rounds: int) -> None:
    answers: dict[str, list[dict]] = {label: [] for label in workers}
    for label, worker in workers.items():
        # The time of scoring leaves out compilation.
        if race.request["work"] != "score" and race.contenders[label][0] == "ropewalk":
            worker.ask(race.request)  # compiles
    for _ in range(rounds if race.timed else 1):
        for label, worker in workers.items():
            time.sleep(0.2)  # the last one's threads may still spin
            answers[label].append(worker.ask(race.request))
    print(race.name)
    for label, own in answers.items():
        ratios = [
            a["rate"] / b["rate"] for a, b in zip(next(iter(answers.values())), own, strict=True)
        ]
        line = f"  {label:36} {statistics.median(a['rate'] for a in own):8,.1f} tokens/s"
        line += f"  ratio {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        if "loss" in own[0]:
            line += f"  perplexity {math.exp(own[0]['loss']):.3f}"
        if (accepted := own[0].get("accepted")) is not None:
            line += f"  accepted {accepted:.0%}"
        print(line, flush=True)


def run_group(group: Iterator[Race], peers: Path | None, rounds: int) -> None:
    """Workers end with their group, since those of all groups do not fit in memory together."""
    started = {}
    with contextlib.ExitStack() as stack:
        for race in group:
            workers = {}
            for label, (kind, settings) in race.contenders.items():
                if kind == "ropewalk":
                    python = [sys.executable]
                elif peers:
                    python = ["env", *KEEP_MEMORY, peers / "torch/bin/python"]
                else:
                    continue
                if (key := repr((kind, settings))) not in started:
                    worker = Worker([*python, WORKERS / f"{kind}_inference.py"], settings)
                    started[key] = stack.enter_context(contextlib.closing(worker))
                workers[label] = started[key]
            run(race, workers, rounds)


def time_to_first_token(model: str, rounds: int) -> None:
    command = [sys.executable, "-m", "llm", "generate", model, "--prompt", "Once upon a time"]
    seconds = []
    for _ in range(1 + rounds):  # the first may compile
        started = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            process.stdout.read(1)
            seconds.append(time.perf_counter() - started)
            process.communicate()
    print(f"to the first token: {seconds[0]:.1f} s, then {statistics.median(seconds[1:]):.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="of at least 16,384 tokens")
    parser.add_argument("--peers", type=Path, help="the folder of the peers' environments")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    text = args.text.read_text("utf-8-sig")[:200_000]
    if "start" in args.only:
        time_to_first_token(args.model, args.rounds)
    for group in args.only:
        run_group(races(group, args.model, text), args.peers, args.rounds)


if __name__ == "__main__":
    main()
