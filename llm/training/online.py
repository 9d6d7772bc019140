"""The supply of PPO and GRPO: each step's batch is sampled from the weights as they stand."""

import collections
import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from llm import hardware
from llm.cluster import hosts
from llm.data.trees import Form, Prompt
from llm.errors import UserError
from llm.generate.scheduler import Provision
from llm.inference.loading import load
from llm.model.config import ModelConfig
from llm.model.weights import Params
from llm.objectives.policy import Policy
from llm.ops.rope import Rope
from llm.rl.judge import Judge
from llm.rl.rollouts import Experience, Rollouts, roll_out
from llm.sharding import bytes_on_a_device
from llm.tokens import Batch, bucket
from llm.training.evaluation import for_inference
from llm.training.feeding import Share, to_devices
from llm.training.job import Job
from llm.training.metrics import Row
from llm.training.reference import Reference, digest
from llm.training.resume import refusal
from llm.training.run_folder import RunFolder
from llm.training.step import State
from llm.training.supply import Lesson, Supply


class Online(Supply):
    samples = True

    def __init__(self, job: Job, state: State) -> None:
        objective, size = job.plan.trainer.objective, job.config.train.batch_size
        assert isinstance(objective, Policy)
        # Every process samples for all prompts.
        job = dataclasses.replace(job, share=Share((), size // objective.group_size).whole)
        super().__init__(job, state)
        self._objective, self._reference = objective, Reference(job, state)
        self._first = self._reference.params(state)
        mesh = None if hardware.cpu_lanes() else job.plan.strategy.mesh
        dtype = job.plan.trainer.model.execution.dtype
        self._judge = Judge(objective.rewards, functools.partial(load, dtype=dtype, mesh=mesh))
        judges = {label: model.params for label, model in self._judge.models.items()}
        with jax.set_mesh(job.plan.mesh if mesh else None):
            identities = {"reference": self._reference.identity, "judges": digest(judges)}
        self.record = job.record | identities
        if job.resumed and job.resumed.manifest.run["judges"] != self.record["judges"]:
            raise refusal(job.resumed, "the reward model, or its dtype, is not the same as before")
        data: Any = filter(None, [job.corpus.valid, *(each for each, _ in job.corpus.train)])
        length = max(int(each.sizes[:, 0].max()) for each in data) + objective.max_new_tokens
        _check_rope(job.model, length)
        capacity = bucket(length, 64 if hardware.on_cpu() else 512)  # in attention's blocks
        held = bytes_on_a_device([state[:2], judges, None if state.frozen else self._first])
        self._provision = Provision(size, capacity, held)

    def example(self) -> Batch:
        size, shape = self.job.config.train.batch_size, self._objective.row_shape(self._form.length)
        return to_devices(shape.batch(lambda length, dtype: np.zeros((size, length), dtype), False))

    def start(self, state: State, folder: RunFolder) -> None:
        self._folder = folder

    def lesson(self, step: int, data: Any, state: State) -> Lesson:
        objective, params = self._objective, self.job.plan.trainer.running(state)
        prompts = [prompt for prompt in data for _ in range(objective.group_size)]
        rollouts = self._roll_out(params, prompts, self.job.config.train.batch_of(step))
        self._latest = rollouts
        measures = (functools.partial(self._reference.measure, p) for p in (params, self._first))
        batch = self._experience(rollouts).for_training(*measures)
        figures = {name: float(values.mean()) for name, values in rollouts.figures.items()}
        if objective.group_size > 1:
            spread = np.ptp(rollouts.rewards.reshape(-1, objective.group_size), axis=1)
            figures["flat_groups"] = float((spread == 0).mean())
        return Lesson(to_devices(batch), objective.epochs, figures)

    def reported(self, step: int, row: Row) -> Row:
        row = row | {"kl": row["kl"] * row["length"]}  # the step gives it for a token
        if step == 1 or step % self._objective.sample_every == 0 or self.objection(row):
            lines = (json.dumps(each, ensure_ascii=False) + "\n" for each in self._latest.records())
            self._folder.keep_rollouts(step, "".join(lines))
        return row

    def objection(self, row: Row) -> str | None:
        if (limit := self._objective.kl_limit) is None or row.get("kl", 0) <= limit:
            return None
        return (
            f"the KL has reached {row['kl']:.3g} nats a reply, above objective.kl_limit "
            f"({limit:g}). That step is saved, with its rollouts; to go on, raise the limit"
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
        with hosts.watched("sampling and judging", math.inf):  # their parts have limits
            return roll_out(self._objective, model, self._judge, prompts, seed, self._provision)

    def _experience(self, rollouts: Rollouts) -> Experience:
        rows, devices = self.job.config.train.batch_size, self.job.plan.strategy.mesh.row_shards
        return Experience(rollouts, self._form, rows, devices)


def _check_rope(model: ModelConfig, length: int) -> None:
    """A reply is sampled before its length is known, and would be trained at other frequencies."""
    rope = model.position
    if isinstance(rope, Rope) and rope.spectrum(model.head_size).regime(np.array(length)):
        raise UserError(
            f"this model's RoPE scaling changes within {length:,} tokens; lower train.seq_len and "
            "objective.max_new_tokens to its original length, or set a fixed scaling in rope"
        )
