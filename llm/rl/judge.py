"""Gives replies their rewards."""

import importlib
import importlib.util
import math
import numbers
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llm.cluster import hosts
from llm.data.trees import Prompt
from llm.data.turns import joined
from llm.errors import UserError
from llm.files import local_path
from llm.inference.model import Model
from llm.objectives.rewards import Learned, Python, Reward

type Check = Callable[[str, dict[str, Any]], Any]


class Judge:
    def __init__(
        self, rewards: Sequence[Reward], load: Callable[[str], Model], plain: bool
    ) -> None:
        """If `plain`, a reward model reads the texts without its chat template."""
        self._plain, self._judges = plain, dict[str, Model | Check]()
        for reward in rewards:
            if isinstance(reward, Learned):
                self._judges[reward.label] = model = load(reward.path)
                if model.config.head != "score":
                    raise UserError(
                        f"{reward.path} is no reward model; train one with reward_model"
                    )
            else:
                own = isinstance(reward, Python)
                self._judges[reward.label] = _imported(reward.function) if own else reward  # type: ignore[union-attr, assignment]

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> dict[str, np.ndarray]:
        """By each reward's label. All processes call it, and share the work."""
        found, cases = {}, list(zip(prompts, replies, strict=True))
        for label, judge in self._judges.items():
            if isinstance(judge, Model):
                whole = [[*p.turns, {"role": "assistant", "content": text}] for p, text in cases]
                found[label] = judge.score(list(map(joined, whole)) if self._plain else whole)
                continue
            found[label], team = np.zeros(len(cases)), hosts.count()
            with hosts.watched(f"in the reward {label}", math.inf):
                own = [_checked(label, judge, *case) for case in cases[hosts.index() :: team]]
            for process, values in enumerate(hosts.gather(own)):
                found[label][process::team] = values
        return found


def _checked(label: str, check: Check, prompt: Prompt, reply: str) -> float:
    try:
        value = check(reply, dict(prompt.record))
    except Exception as error:  # the user's code
        raise UserError(f"the reward {label} failed on {reply!r:.80}: {_told(error)}") from error
    if not (isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)):
        raise UserError(f"the reward {label} gave {value!r:.60} for {reply!r:.80}, not a number")
    return float(value)


def _imported(function: str) -> Check:
    source, _, name = function.rpartition(":")
    try:
        if source.endswith(".py"):
            spec: Any = importlib.util.spec_from_file_location(function, local_path(source))
            module = sys.modules[function] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(source)
        return getattr(module, name)
    except Exception as error:  # the user's code
        raise UserError(f"objective.rewards: cannot import {function}: {error!r}") from error


def _told(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r} at {frame.filename}:{frame.lineno}"
