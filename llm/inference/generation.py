"""One request to generate: its options, its run, and its results."""

import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
import pydantic

from llm.cluster import hosts
from llm.config import Count, Seed
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.generate.decode import Rules
from llm.generate.sampling import Sampling
from llm.generate.scheduler import Prompt, Provision, Scheduler, Slots, Usage, far_shorter
from llm.generate.text import Transcript
from llm.model.transformer import Program

if TYPE_CHECKING:
    from llm.inference.model import Model

LOOK_UP = "ngram"


class Request(Sampling):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=False)

    max_new_tokens: Count = 100
    stop: tuple[int | str, ...] = ()
    """Token ids and strings that end a text, besides the checkpoint's end tokens."""
    seed: Seed | tuple[Seed, ...] | None = None
    """One for all, or one for each prompt. Random if left out."""
    chat: bool = False
    """Makes each text a user's message, in the model's template."""
    draft: Any = None
    """A smaller model that guesses tokens ahead, or "ngram" to look them up in the text so far."""
    draft_tokens: int | None = pydantic.Field(default=None, ge=1, le=63)

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str | int) else stop

    @classmethod
    def over_defaults(
        cls, tokenizer: Tokenizer, options: Mapping[str, Any], **fallbacks: Any
    ) -> Self:
        """An option that is left out, or None, is as the checkpoint states it, if it does."""
        stated, names = (
            tokenizer.settings("generation_config.json"),
            [*Sampling.model_fields, "max_new_tokens"],
        )
        defaults = fallbacks | {
            name: stated[name] for name in names if stated.get(name) is not None
        }
        if defaults.get("top_k") == -1:  # another library's way to say "all"
            del defaults["top_k"]
        if stated.get("do_sample") is False:
            defaults["temperature"] = 0
        given = {name: value for name, value in options.items() if value is not None}
        origin = "generation_config.json"
        return cls.parse(defaults | given, places={(k,): origin for k in defaults.keys() - given})


@dataclasses.dataclass(frozen=True)
class Generation:
    text: str
    """The new text, without the stop token or string."""
    token_ids: list[int]
    """The new ids, with the one that stopped it."""
    stopped: bool
    """False if the token limit ended it."""
    log_probabilities: list[float] = dataclasses.field(compare=False)
    """Of each id, by the model itself: before the temperature, penalty and cuts."""


class Generations(list[Generation]):
    """One result for each prompt. No time includes loading or compilation."""

    seed: int | tuple[int, ...]
    usage: Usage

    @property
    def decode_tokens_per_second(self) -> float:
        return sum(len(each.token_ids) for each in self) / (self.usage.decode_seconds or 1)

    @property
    def prefill_tokens_per_second(self) -> float:
        return self.usage.prefill_tokens / (self.usage.prefill_seconds or 1)

    @property
    def acceptance_rate(self) -> float | None:
        return self.usage.accepted / self.usage.proposed if self.usage.proposed else None


class Job:
    def __init__(
        self,
        model: Model,
        prompts: Sequence[list[int]],
        request: Request,
        slots: Slots | None = None,
        progress: Callable[[int], None] = lambda _: None,
        provision: Provision | None = None,
    ) -> None:
        """`slots` are an earlier job's, whose cache this one goes on from."""
        self._model, limit = model, request.max_new_tokens
        self.seed = request.seed
        if self.seed is None:
            self.seed = hosts.from_first(lambda: random.SystemRandom().randrange(2**31))
        seeds = [(self.seed, n) for n in range(len(prompts))]
        if isinstance(self.seed, tuple):
            if len(self.seed) != len(prompts):
                raise UserError(f"there are {len(self.seed)} seeds for {len(prompts)} prompts")
            seeds = [(seed, 0) for seed in self.seed]
        queue = [Prompt(ids, *seed) for ids, seed in zip(prompts, seeds, strict=True)]  # type: ignore[arg-type]
        continued, longest = model.config.type == "decoder", max(map(len, prompts), default=0)
        programs = _programs(model, request.draft)
        for program in programs:
            program.model.config.check_length(longest + limit if continued else max(longest, limit))
        stop_ids, self._strings = _stops(model, request.stop)
        allowed, stops = np.zeros((2, model.known_ids[-1] + 1), bool)
        allowed[model.known_ids], stops[[n for n in stop_ids if n < len(stops)]] = True, True
        self._texts = [
            Transcript(model.tokenizer, ids if continued else [], stop_ids, self._strings)
            for ids in prompts
        ]
        self._scores: list[list[float]] = [[] for _ in prompts]
        guesses = request.draft_tokens or (3 if len(programs) > 1 else 7)
        rules, guesses = Rules(request.sampler, allowed, stops), guesses if request.draft else 0

        def schedule(members: Sequence[int]) -> Scheduler:
            own = [queue[n] for n in members]
            with jax.set_mesh(model.mesh):
                places = slots or Slots(programs, own, limit, provision)
                if continued:
                    places.make_room(max((len(each.ids) for each in own), default=0) + limit)
                return Scheduler(places, own, limit, rules, guesses, progress)

        sizes = [len(ids) + limit for ids in prompts]
        self._short = [] if slots or provision else far_shorter(sizes)
        self._members = sorted(set(range(len(prompts))) - set(self._short))
        self._schedule, self._scheduler = schedule, schedule(self._members)

    @property
    def slots(self) -> Slots:
        return self._scheduler.slots

    @property
    def finished(self) -> bool:
        return self._scheduler.finished and not self._short

    def advance(self, steps: int) -> list[str]:
        """The texts that have become certain."""
        if self._scheduler.finished and self._short:
            usage, self._scheduler = self._scheduler.usage, self._schedule(self._short)
            self._scheduler.usage, self._members, self._short = usage, self._short, []
        with jax.set_mesh(self._model.mesh):
            pieces = self._scheduler.advance(steps)
        texts = []
        for piece in pieces:
            transcript = self._texts[number := self._members[piece.prompt]]
            texts.append(transcript.add(piece.ids, piece.last))
            self._scores[number] += piece.log_probabilities
            if transcript.stopped:
                self._scheduler.cancel(piece.prompt)
        return texts

    def stream(self, steps: int = 1) -> Iterator[str]:
        while not self.finished:
            yield from filter(None, self.advance(steps))

    def finish(self) -> Generations:
        for _ in self.stream(4 if self._strings else 32):  # only the host can see a stop string
            pass
        return self.results

    @property
    def results(self) -> Generations:
        """So far."""
        results = Generations(
            Generation(each.text, each.ids, each.stopped, scores[: len(each.ids)])
            for each, scores in zip(self._texts, self._scores, strict=True)
        )
        results.seed, results.usage = self.seed, self._scheduler.usage  # type: ignore[assignment]
        return results


def _programs(model: Model, draft: Any) -> list[Program]:
    if draft is None or draft == LOOK_UP:
        return [model.program]
    if not isinstance(draft, type(model)):
        raise UserError(f"a draft is a loaded model or {LOOK_UP!r}, not {draft!r:.60}")
    if draft.config.type != model.config.type:
        raise UserError(f"the draft is a {draft.config.type}, and the model a {model.config.type}")
    if draft.tokenizer.content != model.tokenizer.content or len(draft.known_ids) != len(
        model.known_ids
    ):
        ours, its = ([m.tokenizer.token_of(int(n)) for n in m.known_ids] for m in (model, draft))
        if ours != its:
            raise UserError("the draft has another vocabulary; take one with the model's tokenizer")
    if draft.mesh != model.mesh:
        raise UserError("the draft lies on other devices; load it with the model's mesh")
    return [model.program, draft.program]


def _stops(model: Model, stop: Sequence[int | str]) -> tuple[set[int], list[str]]:
    """A string may also name a special token, which has no text."""
    if "" in (strings := [each for each in stop if isinstance(each, str)]):
        raise UserError("a stop string is empty")
    tokenizer, ids = model.tokenizer, [each for each in stop if not isinstance(each, str)]
    ids += [n for n in map(tokenizer.id_of, strings) if n is not None and not tokenizer.decode([n])]
    return {*tokenizer.stop_ids, *model.checked(ids)}, strings
