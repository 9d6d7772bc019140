"""Keeps a fixed set of slots busy from a queue of prompts."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from llm import hardware
from llm.cluster import hosts
from llm.errors import UserError
from llm.generate.decode import Rows, Rules, State, Tally, decode
from llm.generate.reader import Reader
from llm.generate.speculation import Pacer, is_repeating
from llm.model.cost import cache_bytes
from llm.model.transformer import Program
from llm.sharding import ACTIVATION_RULES, bytes_on_a_device, replicated, shards
from llm.tokens import bucket


class Prompt(NamedTuple):
    ids: list[int]
    seed: int
    stream: int


class Piece(NamedTuple):
    """What one prompt gained in one turn."""

    prompt: int
    ids: list[int]
    log_probabilities: list[float]
    last: bool


@dataclasses.dataclass
class Usage:
    """No time includes loading or compilation."""

    prefill_tokens: int = 0
    """Those that were really read; a shared prefix counts once."""
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    proposed: int = 0
    """Guesses that were judged. Those after a wrong one are not."""
    accepted: int = 0
    cache_bytes: int = 0


class Provision(NamedTuple):
    """What to make slots for. A caller that always asks for the same compiles once."""

    prompts: int
    capacity: int
    reserved: int = 0
    """Bytes of each device that others hold."""


class Slots:
    """The caches of a model and of its draft. Use it under their mesh."""

    def __init__(
        self,
        programs: Sequence[Program],
        prompts: Sequence[Prompt],
        limit: int,
        provision: Provision | None = None,
    ) -> None:
        self._programs, config = programs, programs[0].model.config
        longest = max((len(prompt.ids) for prompt in prompts), default=0)
        source_length = bucket(longest, 16) if config.encoder_layers else 0
        room = bucket(1 + limit, 64) if source_length else _capacity(longest + limit)
        needed = Provision(len(prompts), room)
        count, self.capacity, self._reserved = provision or needed
        self.count = self._count(count, self.capacity + source_length)
        self.readers = [Reader(p, self.count, self.capacity, source_length) for p in programs]

    def make_room(self, length: int) -> None:
        if length > self.capacity:
            self._count(self.count, _capacity(length))
            self.capacity = _capacity(length)
            for reader in self.readers:
                reader.grow(self.capacity)

    def _count(self, prompts: int, length: int) -> int:
        """As many as memory and the device's arithmetic make worthwhile."""
        runs, memory = shards(ACTIVATION_RULES["B"]), _least_memory()
        row = length * sum(
            cache_bytes(p.model.config, p.model.cache_value_bytes) for p in self._programs
        )
        share = row * runs / max(1, jax.sharding.get_abstract_mesh().size)  # on one device
        if share > memory:
            raise UserError(
                f"a cache for {length:,} tokens takes {row / 2**30:,.0f} GiB, more than there is; "
                "lower max_new_tokens, shorten the prompt, or quantize the cache"
            )
        free = memory - self._reserved - bytes_on_a_device(self._programs)
        most, budget = (64, min(1 << 30, free / 4)) if hardware.on_cpu() else (256, free / 3)
        return runs * max(1, min(bucket(-(-prompts // runs), 1), most, int(budget / share)))


@functools.cache
def _least_memory() -> int:
    return min(hosts.gather(hardware.memory_bytes()))  # all processes must take as many slots


def _capacity(length: int) -> int:
    return bucket(length, 512)


def far_shorter(lengths: Sequence[int]) -> list[int]:
    """The rows that should get slots of their own: a slot costs what its longest neighbour does."""
    longest = _capacity(max(lengths, default=0))
    return [n for n, length in enumerate(lengths) if 4 * _capacity(length) <= longest]


class Scheduler:
    def __init__(
        self,
        slots: Slots,
        prompts: Sequence[Prompt],
        limit: int,
        rules: Rules,
        guesses: int = 0,
        progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.slots, self._prompts, self._limit, self._rules = slots, prompts, limit, rules
        self._guesses, self._progress = guesses, progress
        self._target, self._draft = slots.readers[0], next(iter(slots.readers[1:]), None)
        self._config = self._target.program.model.config
        # In sorted order, each prompt follows the one with which it shares the longest prefix.
        order = sorted(range(len(prompts)), key=lambda n: prompts[n].ids)
        self._queue, self._owners = collections.deque(order), dict[int, int]()
        history = np.zeros((slots.count, slots.capacity), np.int32)
        starts, lengths, ends = np.zeros((3, slots.count), np.int32)
        seeds = np.zeros((slots.count, 2), np.int32)
        self._rows = Rows(history, history.astype(np.float32), starts, lengths, ends, seeds)
        draft = self._draft.program if self._draft else None
        self._pacer = Pacer(self._target.program, draft, guesses)
        self._compiled: set[int] = set()
        caches = jax.tree.leaves([reader.cache for reader in slots.readers])
        self.usage = Usage(cache_bytes=sum(x.nbytes for x in caches))

    @property
    def finished(self) -> bool:
        return not (self._queue or self._owners)

    def cancel(self, prompt: int) -> None:
        for slot in [slot for slot, owner in self._owners.items() if owner == prompt]:
            self._rows.ends[slot] = self._rows.lengths[slot]
            del self._owners[slot]

    def advance(self, steps: int) -> list[Piece]:
        """Fills the free slots, and decodes for up to `steps` steps."""
        self._admit()
        before, running = self._rows.lengths.copy(), self._rows.lengths < self._rows.ends
        tokens, seconds = self._target.tokens, self._target.seconds
        self._target.catch_up(self._rows.history, before - 1, running, progress=self._progress)
        self.usage.prefill_tokens += self._target.tokens - tokens
        self.usage.prefill_seconds += self._target.seconds - seconds
        if self._guesses and not self._draft:  # a look-up can be judged in hindsight, at no cost
            texts = (self._rows.history[n, : before[n]] for n in np.flatnonzero(running))
            steps = min(steps, 8)
            if all(map(is_repeating, texts)):
                self._pacer.pause = 0
        if self._guesses and self._pacer.pause <= 0:
            tally = self._decode(self._guesses, self._pacer.steps, running)
            self._pacer.record(self.slots.count, (self._rows.lengths - before).sum() / tally.turns)
        else:
            self._decode(0, min(steps, self._pacer.pause or steps), running)
            self._pacer.pause = max(0, self._pacer.pause - int((self._rows.lengths - before).max()))
        rows, pieces = self._rows, []
        for slot, owner in list(self._owners.items()):
            new, last = (
                np.s_[slot, before[slot] : rows.lengths[slot]],
                rows.lengths[slot] == rows.ends[slot],
            )
            pieces.append(
                Piece(owner, rows.history[new].tolist(), rows.log_probabilities[new].tolist(), last)
            )
            if last:
                del self._owners[slot]
        return pieces

    def _admit(self) -> None:
        rows, runs = self._rows, shards(ACTIVATION_RULES["B"])
        dealt = np.arange(self.slots.count).reshape(runs, -1).T.ravel().tolist()
        # Devices get equally many, and prompts that are alike stay on one.
        for slot in sorted(
            [slot for slot in dealt if slot not in self._owners][: len(self._queue)]
        ):
            self._owners[slot] = self._queue.popleft()
            ids, *seeds = self._prompts[self._owners[slot]]
            source = ids if self._config.encoder_layers else None
            ids = ids if source is None else [self._config.start_id]
            if (end := len(ids) + self._limit) > self.slots.capacity:
                raise UserError(f"{end} tokens overflow a cache of {self.slots.capacity}")
            rows.history[slot, : len(ids)], rows.seeds[slot] = ids, seeds
            rows.starts[slot], rows.lengths[slot], rows.ends[slot] = len(ids), len(ids), end
            for reader in self.slots.readers:
                reader.assign(slot, end, source)

    def _decode(self, guesses: int, steps: int, running: np.ndarray) -> Tally:
        rows, draft = self._rows, self._draft if guesses else None
        if draft:
            seconds = draft.seconds
            draft.catch_up(rows.history, rows.lengths - 1, running, slack=1)
            if (rows.lengths == rows.starts)[running].all():
                self.usage.prefill_seconds += draft.seconds - seconds
            else:
                self.usage.decode_seconds += draft.seconds - seconds

        def run(steps: int) -> Tally:
            state = State(replicated(rows), self._target.cache, draft.cache if draft else None)
            fewest = int(running.sum()) if self._queue else 1  # a free slot is refilled at once
            programs = self._target.program, draft and draft.program
            state = decode(guesses, *programs, self._rules, state, steps, fewest)
            self._rows = jax.tree.map(np.array, state.rows)
            self._target.keep(state.cache, self._rows.history, running)
            if draft:
                draft.keep(state.draft_cache, self._rows.history, running)
            return jax.tree.map(int, state.tally)

        if guesses not in self._compiled:
            run(0)
            self._compiled.add(guesses)
        started = time.perf_counter()
        tally = run(steps)
        self.usage.decode_seconds += time.perf_counter() - started
        self.usage.proposed += tally.proposed
        self.usage.accepted += tally.accepted
        return tally
