"""What to measure at which lengths, as trials that any model with the tokenizer can take."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from random import Random
from typing import Annotated, Any

import numpy as np
import pydantic

from llm import hardware, messages
from llm.cluster import hosts
from llm.config import Config, Count, Seed
from llm.data.chat import template_of
from llm.data.config import OneOrMany, files_at
from llm.data.readers import File
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.evaluate import intervals, scoring, tasks
from llm.evaluate.haystack import Haystack, Puzzle
from llm.evaluate.perplexity import summarise
from llm.evaluate.windows import Window, windows
from llm.inference.model import Model
from llm.model.config import ModelConfig

PERPLEXITY = "perplexity"
GREEDY = {"temperature": 0, "repetition_penalty": 1}

_AsText = pydantic.BeforeValidator(lambda v: v if isinstance(v, dict) else str(v))
_Paths = Annotated[tuple[Annotated[str, _AsText], ...], OneOrMany]
_Length = Annotated[int, pydantic.Field(ge=2, le=1 << 24)]


class Suite(Config):
    tasks: Annotated[tuple[str, ...], OneOrMany] = ()
    """By default perplexity if there is text, and otherwise passkey."""
    lengths: Annotated[tuple[_Length, ...], OneOrMany, pydantic.Field(min_length=1)]
    text: _Paths = ()
    text_field: str = "text"
    max_windows: Count = 4
    """Of the longest length. Shorter lengths score the same tokens."""
    depths: int = pydantic.Field(default=5, ge=1, le=101)
    samples: int = pydantic.Field(default=4, ge=1, le=1000)
    """For each depth."""
    haystack: _Paths = ()
    """Prose to hide needles in. By default it is made up."""
    qa: _Paths = ()
    """Each file of questions is one more task."""
    chat: bool | None = None
    """By default, whether the model has a chat template."""
    seed: Seed = 0

    @pydantic.field_validator("tasks")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(name.lower().replace("-", "_") for name in names)
        known = [PERPLEXITY, "ruler", *tasks.TASKS]
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"there is no task {unknown[0]}; choose from {', '.join(known)}")
        return names

    def trials(
        self, tokenizer: Tokenizer, config: ModelConfig, text: Sequence[File] = ()
    ) -> list["Trial"]:
        """From the shortest length up. A mistake in the request shows here, before any has run."""
        if config.type != "decoder":
            raise UserError(f"these evaluations need a decoder, and this is an {config.type}")
        text = files_at(self.text, self.text_field) if self.text else text
        names = self.tasks or ([PERPLEXITY] if text else [] if self.qa else ["passkey"])
        names = [n for name in names for n in (tasks.RULER if name == "ruler" else [name])]
        chosen = {name: tasks.TASKS[name] for name in names if name != PERPLEXITY}
        if self.text and PERPLEXITY not in names:
            raise UserError(
                "text is for perplexity, which is not among the tasks; needles take a haystack"
            )
        if self.haystack and all(task.filler for task in chosen.values()):
            raise UserError("a haystack is for tasks in prose, such as needle, and none is chosen")
        for number, file in enumerate(files_at(self.qa) if self.qa else (), 1):
            chosen[f"qa_{number}"] = tasks.questions(file.path)
        prose = (
            tasks.prose_of(files_at(self.haystack, self.text_field))
            if self.haystack
            else tasks.made_up_prose
        )
        lengths = sorted(set(self.lengths))
        config.check_length(lengths[-1] + (_LONGEST_REPLY if chosen else 0))
        whole = []
        if PERPLEXITY in names:
            whole = long_windows(text, tokenizer, lengths[-1], self.max_windows)
            scoring.check(config, whole)
        found: list[Trial] = []
        for length in lengths:
            if whole:
                found.append(Scoring(length, whole, tokenizer))
            for name, task in chosen.items():
                found.append(
                    trial := Retrieval(length, name, task, task.filler or prose, self, tokenizer)
                )
                if length == lengths[0]:
                    trial.inputs()
        return found


def default_lengths(config: ModelConfig, wanted: Sequence[int]) -> list[int]:
    """Learned positions must leave room for a reply."""
    if not config.max_length:
        raise UserError("this model states no trained length; give the lengths")
    if config.position.type == "learned":
        return [max(2, min(length, config.max_length - _LONGEST_REPLY)) for length in wanted]
    return list(wanted)


def long_windows(
    files: Sequence[File], tokenizer: Tokenizer, length: int, most: int
) -> list[Window]:
    if not files:
        raise UserError("perplexity needs some text; name a file of it")
    each = (
        (w for w in windows([file], tokenizer, length, length) if len(w.ids) == length)
        for file in files
    )
    found, waiting = list[Window](), collections.deque(each)
    while waiting and len(found) < most:  # the files take turns
        if window := next(source := waiting.popleft(), None):
            found.append(window)
            waiting.append(source)
    if not found:
        raise UserError(f"{files[0].path}: no document has {length:,} tokens; give a longer text")
    return found


@dataclasses.dataclass(frozen=True)
class Scoring:
    length: int
    whole: list[Window]
    tokenizer: Tokenizer
    name = PERPLEXITY

    def inputs(self) -> list[Window]:
        """Each part starts as a document does."""
        start = np.array(self.tokenizer.prefix, np.int64)
        size = max(1, self.length - len(start))

        def parts(ids: np.ndarray) -> Iterator[np.ndarray]:
            yield ids[: self.length]
            for first in range(self.length, len(ids), size):
                yield np.append(start, ids[first : first + size])

        return [
            Window(ids, 1) for window in self.whole for ids in parts(window.ids) if len(ids) > 1
        ]

    def run(self, model: Model, inputs: list[Window]) -> dict[str, Any]:
        """`by_eighth` is of the whole windows, so it holds the same tokens at every length."""
        scores = scoring.score(model, inputs)
        nats = np.concatenate(scores.nats).reshape(len(self.whole), -1).mean(0)
        eighths = [float(part.mean()) for part in np.array_split(nats.repeat(8), 8)]
        figures = summarise(model, [(inputs, scores)]) | {"by_eighth": eighths}
        return {"task": self.name, "length": self.length} | figures


_LONGEST_REPLY = 128


@dataclasses.dataclass(frozen=True)
class Retrieval:
    length: int
    name: str
    task: tasks.Task
    filler: tasks.Filler
    suite: Suite
    tokenizer: Tokenizer

    @functools.cached_property
    def depths(self) -> list[float]:
        return np.linspace(0, 1, self.suite.depths).tolist() if self.suite.depths > 1 else [0.5]

    def inputs(self) -> list[tuple[list[int], Puzzle]]:
        """The same puzzles at every length, and with any number of samples."""
        suite, seed = self.suite, f"{self.suite.seed} {self.name}"
        as_chat = bool(template_of(self.tokenizer)) if suite.chat is None else suite.chat
        places = itertools.product(self.depths, range(suite.samples))
        puzzles = [self.task.puzzle(Random(f"{seed} {d} {n}"), d, self.length) for d, n in places]
        try:
            haystack = Haystack(self.tokenizer, self.filler(Random(seed)), self.length, as_chat)
            return [(haystack.prompt(puzzle), puzzle) for puzzle in puzzles]
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None

    def run(self, model: Model, inputs: list[tuple[list[int], Puzzle]]) -> dict[str, Any]:
        prompts, puzzles = zip(*inputs, strict=True)
        needed = max(map(len, self.tokenizer.encode_plain([", ".join(p.answers) for p in puzzles])))
        wordy = puzzles[0].alternatives or len(puzzles[0].answers) > 1
        limit = max(min(3 * needed + 24, _LONGEST_REPLY), needed + 8) if wordy else needed + 8
        with (
            messages.progress(f"{self.name} at {self.length:,}", _unshared(prompts)) as advance,
            hosts.watched(f"in {self.name}", hosts.SLOW * len(prompts)),
        ):
            job = model.start(prompts, GREEDY | {"max_new_tokens": limit}, progress=advance)
            replies = job.finish()
        scores = [p.score(reply.text) for p, reply in zip(puzzles, replies, strict=True)]
        groups = itertools.batched(scores, self.suite.samples, strict=True)
        by_depth = zip(self.depths, groups, strict=True)
        usage, worst = replies.usage, int(np.argmin(scores))
        return {
            "task": self.name,
            "length": self.length,
            **summary(scores),
            "by_depth": [
                {"depth": d, **summary(part)} for d, part in by_depth if self.task.has_depth
            ],
            "worst": {"answers": list(puzzles[worst].answers), "reply": replies[worst].text},
            "seconds_per_prompt": (usage.prefill_seconds + usage.decode_seconds) / len(prompts),
            "prefill_tokens_per_second": replies.prefill_tokens_per_second,
            "decode_tokens_per_second": replies.decode_tokens_per_second,
            "cache_bytes": usage.cache_bytes // job.slots.count,
            "peak_memory_bytes": hardware.peak_memory_bytes(),
        }


type Trial = Scoring | Retrieval


def summary(scores: Sequence[float]) -> dict[str, Any]:
    return {
        "score": float(np.mean(scores)),
        "interval": intervals.of_scores(scores),
        "samples": len(scores),
    }


def _unshared(prompts: Sequence[list[int]]) -> int:
    """About how many tokens will be read."""
    rows = np.array(sorted(prompts))
    return int(rows.size - (rows[1:] == rows[:-1]).cumprod(1).sum())
