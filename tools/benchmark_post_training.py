"""Times SFT, DPO or GRPO beside TRL, on the same rows and about as many in a step.

Every contender stays warm in its own process, and they take turns. A ratio is the median over the
rounds. The reference's scores for DPO are computed beforehand on both sides, and not timed.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmark_train import KEEP_MEMORY, WORKERS, Worker


def steps_of(rows: int, micro: int) -> dict[str, int]:
    return {"per_device_train_batch_size": micro, "gradient_accumulation_steps": rows // micro}


def trl_settings(stage: str, examples: int) -> list[dict]:
    """The fastest that we found. Each contender takes 7 GB or more, so there is one."""
    if stage == "sft":
        return [{"packing": True, "max_length": 512, "torch_compile": True, **steps_of(8, 2)}]
    if stage == "dpo":
        return [{"precompute_ref_log_probs": True, **steps_of(48, 12)}]
    return [steps_of(examples, 8)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["sft", "dpo", "grpo"])
    parser.add_argument("data", type=Path, help="messages, pairs, or questions with answers")
    parser.add_argument("overrides", nargs="*", help="for Ropewalk's run file, as key=value")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peers", type=Path, help="the folder of the peers' environments")
    parser.add_argument("--trl", type=json.loads, nargs="+", help="other settings, as JSON")
    parser.add_argument("--rows", type=int, default=288, help="taken from the start of the data")
    parser.add_argument("--replies", type=int, default=64, help="in a step of GRPO")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with args.data.open(encoding="utf-8") as file:
            (data := folder / "rows.jsonl").write_text("".join(itertools.islice(file, args.rows)))
        job = {key: getattr(args, key) for key in ("stage", "model", "max_new_tokens", "overrides")}
        job |= {"data": str(data), "examples": args.replies}
        contenders = {"ropewalk": ([sys.executable, WORKERS / "ropewalk_post.py"], {})}
        for options in (args.trl or trl_settings(args.stage, args.replies)) if args.peers else []:
            command = [
                "env",
                *KEEP_MEMORY,
                args.peers / "torch/bin/python",
                WORKERS / "trl_post.py",
            ]
            contenders[json.dumps(options)] = command, options
        workers, rates = {}, {label: [] for label in contenders}
        for n, (label, (command, options)) in enumerate(contenders.items()):
            worker = Worker(command, job | {"options": options, "folder": str(folder / str(n))})
            workers[label] = stack.enter_context(contextlib.closing(worker))
        for _, (label, worker) in itertools.product(range(args.rounds), workers.items()):
            result = worker.ask(1)
            rates[label].append(result["examples"] / result["seconds"])
    for label, worker in workers.items():
        ratios = [ours / its for ours, its in zip(rates["ropewalk"], rates[label], strict=True)]
        print(
            f"{statistics.median(rates[label]):6.2f} examples/s  ratio "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})  "
            f"warm after {worker.facts['seconds']:.0f} s  {worker.facts['version']}  {label}"
        )


if __name__ == "__main__":
    main()
