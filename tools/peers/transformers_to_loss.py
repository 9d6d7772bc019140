"""Trains a transformers Llama under `torch.compile` until its time is up, on stored batches.

The learning rate follows the clock, so that it has just decayed at the end. Validation is off the
clock. It prints one RESULT line.
"""

import time
from typing import Any

import numpy as np
import torch
from serving import SETTINGS
from transformers_train import Trainer, report

WARMUP = 0.2  # of the time, followed by a linear decay to zero
POINTS = 10


def main(job: dict[str, Any]) -> None:
    torch.manual_seed(0)
    trainer, rows = Trainer(job), np.load(job["rows"])
    train, valid = (torch.from_numpy(rows[name]).long() for name in ("train", "valid"))
    started, compiled, curve, seconds = job["started"], 0.0, [], job["seconds"]
    for step, batch in enumerate(train, 1):
        done = (time.time() - started - compiled) / (seconds - compiled) if compiled else 0
        for group in trainer.optimizer.param_groups:
            group["lr"] = job["learning_rate"] * min(done / WARMUP, (1 - done) / (1 - WARMUP))
        trainer.step(batch)
        now = time.time() - started
        compiled = compiled or now
        if now > seconds * (len(curve) + 1) / POINTS:
            curve.append([now, step * batch[:, 1:].numel(), trainer.evaluate(valid)])
            started = time.time() - now
        if now > seconds:
            return report(curve=curve, seconds=now, first_step_seconds=compiled, **trainer.facts)
    raise SystemExit("the batches ran out before the time")


if __name__ == "__main__":
    main(SETTINGS)
