"""Gives replies their rewards."""

import importlib
import importlib.util
import math
import numbers
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llm.cluster import hosts
from llm.data.trees import Prompt
from llm.errors import Misjudged, UserError
from llm.files import local_path
from llm.inference.model import Model
from llm.objectives.rewards import Learned, Python, Reward

type Check = Callable[[str, dict[str, Any]], Any]


class Judge:
    def __init__(self, rewards: Sequence[Reward], load: Callable[[str], Model]) -> None:
        self._checks, self.models = dict[str, Check](), dict[str, Model]()
        for reward in rewards:
            if isinstance(reward, Learned):
                self.models[reward.label] = load(reward.path)
                if self.models[reward.label].config.head != "score":
                    raise UserError(
                        f"{reward.path} is no reward model; train one with reward_model"
                    )
            else:
                check = _imported(reward.function) if isinstance(reward, Python) else reward
                self._checks[reward.label] = check

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> dict[str, np.ndarray]:
        """By each reward's label. All processes call it, and share the work."""
        cases, team = list(zip(prompts, replies, strict=True)), hosts.count()
        talks = [[*prompt.turns, {"role": "assistant", "content": text}] for prompt, text in cases]
        found = {}
        for label, model in self.models.items():
            try:
                with hosts.watched("in a reward model", hosts.SLOW):
                    found[label] = model.score(talks)
            except UserError as error:
                raise Misjudged(f"the reward {label} failed: {error}") from None
        for label, check in self._checks.items():
            own: list[float] | str
            try:
                own = [_checked(check, *case) for case in cases[hosts.index() :: team]]
            except Misjudged as error:
                own = f"the reward {label} {error}"
            found[label] = np.zeros(len(cases))
            for process, values in enumerate(hosts.gather(own)):
                if isinstance(values, str):
                    raise Misjudged(values)
                found[label][process::team] = values
        return found


def _checked(check: Check, prompt: Prompt, reply: str) -> float:
    try:
        with hosts.watched("in a reward function", hosts.SLOW):
            value = check(reply, dict(prompt.record))
    except (Exception, SystemExit) as error:  # the user's code, which may run a program
        if getattr(error, "code", None) in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            raise
        raise Misjudged(f"failed on {reply!r:.80}: {_told(error)}") from None
    if not (isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)):
        raise Misjudged(f"gave {value!r:.60} for {reply!r:.80}, not a number")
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


def _told(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r} at {frame.filename}:{frame.lineno}"
