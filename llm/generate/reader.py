"""A model's cache for a set of slots, and what it holds, so that no prefix is read twice."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from llm import hardware
from llm.generate import decode
from llm.model.transformer import Program, Transformer
from llm.ops.kv_cache import Cache
from llm.sharding import ACTIVATION_RULES, in_turn, on_each_shard, place, replicated, shards
from llm.tokens import Tokens

_STEPS = 4  # chunks in one call, which a signal cannot interrupt


class Reader:
    """Slots are dealt out in equal runs to the devices that split a batch, and stay there."""

    def __init__(self, program: Program, slots: int, capacity: int, source_length: int) -> None:
        self.program, self.source_length = program, source_length
        self._cache = _empty(program.model, slots, capacity, source_length)
        if jax.sharding.get_mesh().empty:
            self._cache = replicated(self._cache)
        self._held = np.zeros((slots, capacity), np.int32)
        self._filled, self._finals = np.zeros((2, slots), np.int32)
        self._wanted_finals = self._finals.copy()
        self._sources: dict[int, Sequence[int]] = {}
        self._unread = np.zeros(slots, bool)
        self.tokens, self.seconds = 0, 0.0
        """What it has prefilled, without compilation."""

    @property
    def cache(self) -> Cache:
        return _with_lengths(self._cache, self._filled, self._finals)

    def keep(self, cache: Cache, history: np.ndarray, slots: np.ndarray) -> None:
        """After decoding has extended these slots."""
        self._cache, self._held[slots] = cache, history[slots]
        self._filled[slots] = np.asarray(cache.lengths)[slots]

    def assign(self, slot: int, final_length: int, source: Sequence[int] | None) -> None:
        """A new prompt. The slot keeps its tokens until that is read, since they may serve it."""
        self._unread[slot], self._wanted_finals[slot] = True, final_length
        if source is not None:
            self._sources[slot], self._filled[slot] = source, 0

    def grow(self, capacity: int) -> None:
        extra = capacity - self._held.shape[1]
        layers = in_turn(lambda x: _lengthened(x, extra), self._cache.layers)
        self._cache = self._cache._replace(layers=layers)
        self._held = np.pad(self._held, [(0, 0), (0, extra)])

    def catch_up(
        self,
        history: np.ndarray,
        stops: np.ndarray,
        slots: np.ndarray,
        slack: int = 0,
        progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Fill these slots up to `stops`, unless they are within `slack` tokens of it."""
        behind = slots & (self._unread | (self._filled + slack < stops))
        runs = np.arange(len(slots)).reshape(shards(ACTIVATION_RULES["B"]), -1)
        budget = 512 if hardware.on_cpu() else 8192  # tokens in one step of one device
        twins = self._twins(history, stops, behind, runs)
        behind &= twins < 0
        while behind.any():
            queues = [run[behind[run]] for run in runs]
            most = max(
                self._left(queue[0], run, history, stops)
                for queue, run in zip(queues, runs, strict=True)
                if len(queue)
            )
            chunk = next((n for n in (budget // 16, budget // 4) if most <= 3 * n), budget)
            together = max(1, min(budget // max(chunk, self.source_length), runs.shape[1]))
            groups = [
                self._alike(queue[: 2 * together], run, history, stops, chunk)[:together]
                for queue, run in zip(queues, runs, strict=True)
            ]
            # Only two numbers of rows, since each compiles.
            each = together if 2 * max(map(len, groups)) > together else 1
            chosen = np.full((len(runs), each), -1)
            for row, group in zip(chosen, groups, strict=True):
                row[: len(group)] = group[:each]
            self._read(chosen.ravel(), runs, history, stops, chunk, progress)
            behind[chosen[chosen >= 0]] = False
        if (copied := twins >= 0).any():
            origins = np.where(copied, twins, runs.ravel())
            self._cache = _each(_take, [self._cache], origins % runs.shape[1])
            for known in (self._held, self._filled, self._finals):
                known[:] = known[origins]
            self._unread[copied] = False

    def _twins(
        self, history: np.ndarray, stops: np.ndarray, behind: np.ndarray, runs: np.ndarray
    ) -> np.ndarray:
        """For each new prompt, a slot of its run that is about to read the same one, or -1."""
        twins, firsts = np.full(len(behind), -1), dict[tuple, int]()
        for slot in np.flatnonzero(behind & self._unread & (not self.source_length)).tolist():
            prompt = history[slot, : stops[slot]].tobytes()
            first = firsts.setdefault(
                (slot // runs.shape[1], self._wanted_finals[slot], prompt), slot
            )
            twins[slot] = -1 if first == slot else first
        return twins

    def _alike(
        self, queue: np.ndarray, run: np.ndarray, history: np.ndarray, stops: np.ndarray, chunk: int
    ) -> list[int]:
        """The first slot, and those that are short and would not gain by waiting for another."""
        group = queue[:1].tolist()
        for slot in queue[1:]:
            left = self._left(slot, run, history, stops)
            ahead = np.s_[: stops[slot] - left + chunk]
            repeats = left >= chunk and (history[group[-1], ahead] == history[slot, ahead]).all()
            if left <= 3 * chunk and not repeats:
                group.append(slot)
        return group

    def _left(self, slot: int, run: np.ndarray, history: np.ndarray, stops: np.ndarray) -> int:
        return stops[slot] - self._best_prefix(slot, run, history, stops)[1]

    def _best_prefix(
        self, slot: int, run: np.ndarray, history: np.ndarray, stops: np.ndarray
    ) -> tuple[int, int]:
        """The slot that holds most of this one's tokens, and how many."""
        if not self._unread[slot] or self.source_length:
            return slot, int(self._filled[slot])
        same = self._held[run, : stops[slot]] == history[slot, : stops[slot]]
        shared = np.minimum(np.pad(same, [(0, 0), (0, 1)]).argmin(1), self._filled[run])
        if spectrum := self.program.params.get("spectrum"):
            shared *= spectrum.regime(self._finals[run]) == spectrum.regime(
                self._wanted_finals[slot]
            )
        best = (2 * shared + (run == slot)).argmax()
        return run[best], shared[best]

    def _read(
        self,
        chosen: np.ndarray,
        runs: np.ndarray,
        history: np.ndarray,
        stops: np.ndarray,
        chunk: int,
        progress: Callable[[int], None],
    ) -> None:
        """Takes rows out of the cache, extends them, and puts them into `chosen`; -1 is nowhere."""
        size, real = runs.shape[1], chosen >= 0
        found = [
            self._best_prefix(slot, runs[slot // size], history, stops) if slot >= 0 else (0, 0)
            for slot in chosen
        ]
        origins, starts = np.int32(found).T
        slots, ends = chosen[real], np.where(real, stops[chosen], 0).astype(np.int32)
        in_place = np.array_equal(origins, chosen) and np.array_equal(chosen, runs.ravel())
        cache = self._cache if in_place else _each(_take, [self._cache], origins % size)
        cache = _with_lengths(cache, starts, self._wanted_finals[chosen])
        if self._unread[slots].any() and self.source_length:
            sources = [self._sources.get(slot, ()) for slot in chosen]
            cache = decode.encode(
                self.program, cache, replicated(Tokens.padded(sources, self.source_length))
            )
        if steps := -(-int((ends - starts).max()) // chunk):
            inputs = replicated((history[chosen], ends))
            cache = decode.prefill(chunk, self.program, cache, *inputs, 0)  # compiles
            for done in range(0, steps, _STEPS):
                before, started = np.asarray(cache.lengths).sum(), time.perf_counter()
                cache = decode.prefill(
                    chunk, self.program, cache, *inputs, min(_STEPS, steps - done)
                )
                progress(count := int(np.asarray(cache.lengths).sum() - before))
                self.tokens += count
                self.seconds += time.perf_counter() - started
        if not in_place:
            cache = _each(_put, [self._cache, cache], np.where(real, chosen % size, size))
        self._cache, self._held[slots], self._filled[slots] = cache, history[slots], stops[slots]
        self._finals[slots], self._unread[slots] = self._wanted_finals[slots], False


def _with_lengths(cache: Cache, *lengths: Any) -> Cache:
    filled, final = replicated([x.copy() for x in lengths])  # a CPU would donate the originals
    return cache._replace(lengths=filled, final_lengths=final)


def _each(function: Callable[..., Array], caches: list[Cache], rows: np.ndarray) -> Cache:
    """Array by array, so that one small program serves all layers."""
    arrays = (cache._replace(lengths=None, final_lengths=None) for cache in caches)  # type: ignore[arg-type]
    return jax.tree.map(lambda *leaves: function(*leaves, np.int32(rows)), *arrays)


@jax.jit
def _take(x: Array, rows: Array) -> Array:
    letters = "BSK"[: x.ndim]
    return on_each_shard(lambda x, rows: x[rows], [letters, "B"], letters)(x, rows)


@jax.jit(donate_argnums=0)
def _put(x: Array, new: Array, rows: Array) -> Array:
    def put(x: Array, new: Array, rows: Array) -> Array:
        return x.at[rows].set(new, mode="drop")

    letters = "BSK"[: x.ndim]
    return on_each_shard(put, [letters, letters, "B"], letters)(x, new, rows)


@jax.jit(static_argnums=1)
def _lengthened(x: Array, extra: int) -> Array:
    return place(jnp.pad(place(x, "BRK"), [(0, 0), (0, extra), (0, 0), (0, 0)]), "BSK")


@jax.jit(static_argnums=(0, 1, 2, 3))
def _empty(model: Transformer, *sizes: Any) -> Cache:
    return model.empty_cache(*sizes)
