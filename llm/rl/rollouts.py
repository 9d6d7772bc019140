"""A model's replies to prompts, with their rewards, and the batch that trains on them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from llm.cluster import hosts
from llm.data.batches import stacked
from llm.data.trees import Form, Prompt, Tree, pack
from llm.generate.scheduler import Provision
from llm.inference.generation import Generation, Job, Request
from llm.inference.model import Model
from llm.objectives.policy import Policy, Ppo
from llm.rl import advantages
from llm.rl.judge import Judge
from llm.tokens import Batch

type Measure = Callable[[Batch], Mapping[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Rollouts:
    objective: Policy
    prompts: Sequence[Prompt]
    """One for each reply. A group shares one object."""
    replies: Sequence[Generation]
    scores: dict[str, np.ndarray]

    @functools.cached_property
    def rewards(self) -> np.ndarray:
        total = sum(each.weight * self.scores[each.label] for each in self.objective.rewards)
        return total - self.objective.truncation_penalty * self._truncated

    @property
    def _truncated(self) -> np.ndarray:
        return np.array([not reply.stopped for reply in self.replies])

    @property
    def figures(self) -> dict[str, np.ndarray]:
        """Of each reply."""
        several = len(self.scores) > 1 or self.objective.truncation_penalty
        return {
            "reward": self.rewards,
            **{f"reward_{label}": values for label, values in self.scores.items() if several},
            "length": np.array([len(reply.token_ids) for reply in self.replies]),
            "truncated": self._truncated,
        }

    def records(self) -> list[dict[str, Any]]:
        figures = self.figures.items()
        return [
            {"prompt": prompt.turns, "reply": reply.text} | {k: x[n].item() for k, x in figures}
            for n, (prompt, reply) in enumerate(zip(self.prompts, self.replies, strict=True))
        ]


def roll_out(
    objective: Policy,
    model: Model,
    judge: Judge,
    prompts: Sequence[Prompt],
    seed: int,
    provision: Provision,
) -> Rollouts:
    """The checkpoint's own sampling settings do not apply: the loss would not know of them."""
    limit = objective.max_new_tokens
    request = Request(temperature=objective.temperature, max_new_tokens=limit, seed=seed)
    job = Job(model, [prompt.ids for prompt in prompts], request, provision=provision)
    while not job.finished:
        with hosts.watched("sampling", hosts.SLOW):
            job.advance(32)
    replies = job.results
    return Rollouts(objective, prompts, replies, judge(prompts, [each.text for each in replies]))


class Experience:
    """Rollouts in a batch of a fixed size. They fill as few rows as they can."""

    def __init__(self, rollouts: Rollouts, form: Form, rows: int, devices: int) -> None:
        self._rollouts, (trees, members) = rollouts, _trees(rollouts, form)
        sizes = [form.size(len(p), sum(map(len, r)), len(r)) for p, r in trees]
        packed = pack(sizes, form.length, np.argsort(sizes, kind="stable")[::-1].tolist())
        # Each device takes a run of rows, and stops at its last that is used.
        turns = np.arange(rows).reshape(devices, -1).T.ravel().argsort()
        packed = [packed[n] if n < len(packed) else [] for n in turns]
        batch = stacked(form.row([trees[n] for n in row]) for row in packed)
        self.batch: Batch = batch._replace(extras=None)
        self._order = [n for row in packed for tree in row for n in members[tree]]

    def gather(self, values: np.ndarray) -> list[np.ndarray]:
        """From an array like the batch's, the values of each reply's tokens."""
        lengths = [len(self._rollouts.replies[n].token_ids) for n in self._order]
        parts = np.split(values[self.batch.weights > 0].astype(float), np.cumsum(lengths)[:-1])
        return [parts[n] for n in np.argsort(self._order)]

    def spread(self, replies: Sequence[np.ndarray]) -> np.ndarray:
        values = np.zeros_like(self.batch.weights)
        values[self.batch.weights > 0] = np.concatenate([replies[n] for n in self._order])
        return values

    def for_training(self, policy: Measure, reference: Measure) -> Batch:
        objective, rewards = self._rollouts.objective, self._rollouts.rewards
        extras = {"reference": reference(self.batch)["log_probability"]}
        if "old" in objective.inputs:
            extras["old"] = (own := policy(self.batch))["log_probability"]
        if not isinstance(objective, Ppo):
            gains = advantages.group_relative(rewards.reshape(-1, objective.group_size)).ravel()
            ones = self.gather(self.batch.weights)
            extras["advantage"] = self.spread([a * x for a, x in zip(gains, ones, strict=True)])
            return self.batch._replace(extras=extras)
        paid = self.gather(objective.kl_coefficient * (extras["reference"] - extras["old"]))
        values, found = self.gather(own["value"]), []
        for reward, each, value in zip(rewards, paid, values, strict=True):
            each[-1] += reward
            found.append(advantages.generalised(each, value, objective.gamma, objective.gae_lambda))
        extras["old_value"] = self.spread(values)
        extras["return"] = self.spread(found) + extras["old_value"]
        extras["advantage"] = self.spread(advantages.whitened(found))
        return self.batch._replace(extras=extras)


def _trees(rollouts: Rollouts, form: Form) -> tuple[list[Tree], list[list[int]]]:
    """With the numbers of their replies. A group that outgrows a row becomes several."""
    trees, members = list[Tree](), list[list[int]]()
    lengths = [len(reply.token_ids) for reply in rollouts.replies]
    for _, group in itertools.groupby(range(len(lengths)), lambda n: id(rollouts.prompts[n])):
        prompt = rollouts.prompts[(numbers := list(group))[0]].ids
        trunk = form.size(len(prompt), 0, 0)
        sizes = [
            form.size(len(prompt), length, 1) - trunk
            for length in map(lengths.__getitem__, numbers)
        ]
        for part in pack(sizes, form.length - trunk, range(len(sizes))):
            members.append([numbers[n] for n in part])
            trees.append(Tree(prompt, [rollouts.replies[n].token_ids for n in members[-1]]))
    return trees, members
