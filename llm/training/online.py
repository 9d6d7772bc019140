"""The supply of PPO and GRPO: each step's batch is sampled from the weights as they stand."""

import collections
import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from llm import hardware
from llm.cluster import hosts
from llm.data.trees import Form, Prompt
from llm.data.turns import Speller
from llm.inference.loading import load
from llm.model.weights import Params
from llm.objectives.policy import Policy
from llm.rl.judge import Judge
from llm.rl.rollouts import Experience, Rollouts, roll_out
from llm.tokens import Batch, bucket
from llm.training.evaluation import for_inference
from llm.training.feeding import Share, to_devices
from llm.training.job import Job
from llm.training.metrics import Row
from llm.training.reference import Reference
from llm.training.run_folder import RunFolder
from llm.training.step import State
from llm.training.supply import Lesson, Supply


class Online(Supply):
    def __init__(self, job: Job, state: State) -> None:
        objective, size = job.plan.trainer.objective, job.config.train.batch_size
        assert isinstance(objective, Policy)
        # Every process samples for all prompts.
        job = dataclasses.replace(job, share=Share((), size // objective.group_size).whole)
        super().__init__(job, state)
        self._objective, self._reference = objective, Reference(job, state)
        self._first = self._reference.params(state)
        self.record = job.record | {"reference": self._reference.identity}
        self._judge = Judge(
            objective.rewards,
            functools.partial(
                load,
                dtype=job.plan.trainer.model.execution.dtype,
                mesh=None if hardware.cpu_lanes() else job.plan.strategy.mesh,
            ),
            plain=not Speller(job.tokenizer, objective.chat is False).template,
        )
        data: Any = filter(None, [job.corpus.valid, *(each for each, _ in job.corpus.train)])
        longest = max(int(each.sizes[:, 0].max()) for each in data)
        self._capacity = bucket(longest + objective.max_new_tokens, 64)

    def example(self) -> Batch:
        size, shape = self.job.config.train.batch_size, self._objective.row_shape(self._form.length)
        return to_devices(shape.batch(lambda length, dtype: np.zeros((size, length), dtype), False))

    def start(self, state: State, folder: RunFolder) -> None:
        self._folder = folder

    def lesson(self, step: int, data: Any, state: State) -> Lesson:
        objective, params = self._objective, self.job.plan.trainer.running(state)
        prompts = [prompt for prompt in data for _ in range(objective.group_size)]
        rollouts = self._roll_out(params, prompts, self.job.config.train.batch_of(step))
        if step == 1 or step % objective.sample_every == 0:
            lines = (json.dumps(each, ensure_ascii=False) + "\n" for each in rollouts.records())
            self._folder.keep_rollouts(step, "".join(lines))
        measures = (functools.partial(self._reference.measure, p) for p in (params, self._first))
        batch = self._experience(rollouts).for_training(*measures)
        figures = {name: float(values.mean()) for name, values in rollouts.figures.items()}
        if objective.group_size > 1:
            spread = np.ptp(rollouts.rewards.reshape(-1, objective.group_size), axis=1)
            figures["flat_groups"] = float((spread == 0).mean())
        return Lesson(to_devices(batch), objective.epochs, figures)

    def reported(self, row: Row) -> Row:
        return row | {"kl": row["kl"] * row["length"]}  # the step gives it for a token

    def objection(self, row: Row) -> str | None:
        if (limit := self._objective.kl_limit) is None or row.get("kl", 0) <= limit:
            return None
        return (
            f"the KL is {row['kl']:.3g} nats a reply at step {row['step']}, above "
            f"objective.kl_limit ({limit:g}). That step is saved; read the run's rollouts, and "
            "then take an earlier checkpoint or raise the limit"
        )

    def validate(self, state: State) -> Row:
        """One reply to each prompt, from the same random numbers every time."""
        size, params = self.job.config.train.batch_size, self.job.plan.trainer.running(state)
        batches: Any = dataclasses.replace(self.job, share=Share((), size).whole).validation
        found = collections.defaultdict[str, list[float]](list)
        for number, data in enumerate(batches):
            rollouts = self._roll_out(params, [prompt for prompt in data if prompt.ids], 0, number)
            experience = self._experience(rollouts)
            own, first = (
                self._reference.measure(each, experience.batch)["log_probability"]
                for each in (params, self._first)
            )
            kl = np.array([gaps.sum() for gaps in experience.gather(own - first)])
            for name, values in (rollouts.figures | {"kl": kl}).items():
                found[name] += values.tolist()
        return {f"valid_{name}": float(np.mean(values)) for name, values in found.items()}

    @property
    def _form(self) -> Form:
        return Form(self.job.config.train.seq_len, self.job.model.can_share_prompts)

    def _roll_out(self, params: Params, prompts: Sequence[Prompt], *draw: int) -> Rollouts:
        job = self.job
        seed = int(np.random.SeedSequence([job.config.seed, *draw]).generate_state(1)[0] >> 1)
        model = for_inference(job.plan.trainer.model, params, job.tokenizer)
        shape = job.config.train.batch_size, self._capacity  # always the same, to compile once
        with hosts.watched("sampling", float("inf")):
            return roll_out(self._objective, model, self._judge, prompts, seed, shape)

    def _experience(self, rollouts: Rollouts) -> Experience:
        rows, devices = self.job.config.train.batch_size, self.job.plan.strategy.mesh.row_shards
        return Experience(rollouts, self._form, rows, devices)
