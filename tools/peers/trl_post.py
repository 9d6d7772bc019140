"""Worker of benchmark_post_training.py: TRL's trainers, with float32 weights under autocast."""

import json
import re
from typing import Any

import datasets
import torch
import transformers
import trl
from precision import BFLOAT16
from serving import SETTINGS, Turns

stage, options = SETTINGS["stage"], SETTINGS["options"]
turns, seen = Turns(f"TRL {trl.__version__}, torch {torch.__version__}"), []


def user(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


def converted(row: dict) -> dict:
    if stage == "sft":
        return {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}
    if stage == "grpo":
        return {"prompt": user(row["question"]), "answer": str(row["answer"]).split()[-1]}
    replies = {
        side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")
    }
    return {"prompt": user(row["prompt"]), **replies}


def correct(completions: list, answer: list[str], **_: Any) -> list[float]:
    found = (re.findall(r"\d+", each[0]["content"])[-1:] for each in completions)
    return [float(last == [wanted]) for last, wanted in zip(found, answer, strict=True)]


Trainer, Config = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
}[stage]


class Counting(Trainer):
    def compute_loss(self, model: Any, inputs: dict, *rest: Any, **more: Any) -> Any:
        if "position_ids" in inputs:  # packed
            starts = inputs["position_ids"][:, :-1] == 0
            seen.append(int((starts & (inputs["position_ids"][:, 1:] == 1)).sum()))
        else:
            seen.append(
                len(inputs.get("input_ids", inputs.get("prompt_ids"))) // (1 + (stage == "dpo"))
            )
        return super().compute_loss(model, inputs, *rest, **more)


class Waiting(transformers.TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
        turns.after_step(sum(seen))
        seen.clear()


with open(SETTINGS["data"], encoding="utf-8") as file:
    rows = [converted(json.loads(line)) for line in file]
if stage == "grpo":
    options["max_completion_length"] = SETTINGS["max_new_tokens"]
config = Config(
    output_dir=SETTINGS["folder"],
    use_cpu=True,
    bf16=BFLOAT16,
    model_init_kwargs={"dtype": "float32"},
    gradient_checkpointing=False,
    learning_rate=1e-8,
    max_steps=1000,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    **options,
)
rewards = {"reward_funcs": correct} if stage == "grpo" else {}
data = datasets.Dataset.from_list(rows)
Counting(
    SETTINGS["model"], args=config, train_dataset=data, callbacks=[Waiting()], **rewards
).train()
