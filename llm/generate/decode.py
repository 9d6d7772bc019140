"""The compiled loops. Prefill, decoding and the checking of a draft are all `extend`.

A row's cache holds its tokens but the last, so every new token costs one step, and prefill needs no
logits. Only caches stay on the devices between calls.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from llm import hardware
from llm.generate import speculation
from llm.generate.sampling import Sampler, likeliest
from llm.model.transformer import Program
from llm.ops.kv_cache import Cache
from llm.sharding import gathered
from llm.tokens import Tokens


class Rules(NamedTuple):
    sampler: Sampler
    allowed: Bool[Any, "V"]
    """The ids that the tokenizer has. It ends at the last of them."""
    stops: Bool[Any, "V"]


class Rows(NamedTuple):
    history: Int[Any, "B S"]
    """The prompt, and what has been generated."""
    log_probabilities: Float[Any, "B S"]
    starts: Int[Any, "B"]
    lengths: Int[Any, "B"]
    ends: Int[Any, "B"]
    """A row runs while it is shorter than this."""
    seeds: Int[Any, "B 2"]
    """A seed and a stream, so that a row's draws do not depend on its neighbours."""


class Tally(NamedTuple):
    turns: Any = 0
    """Steps, counted for each row that ran."""
    proposed: Any = 0
    accepted: Any = 0


class State(NamedTuple):
    rows: Rows
    cache: Cache
    draft_cache: Cache | None
    tally: Tally = Tally()


@hardware.jit(static_argnums=0, donate_argnums=2)
def prefill(
    chunk: int, program: Program, cache: Cache, history: Array, stops: Array, steps: int
) -> Cache:
    """Reads up to `steps` chunks of each row, from the cache's length towards `stops`."""

    def read(_: Array, cache: Cache) -> Cache:
        tokens = _window(history, cache.lengths, stops, chunk)
        return program.model.extend(program.params, tokens, cache)[1]

    return jax.lax.fori_loop(0, steps, read, cache)


@hardware.jit(donate_argnums=1)
def encode(program: Program, cache: Cache, source: Tokens) -> Cache:
    nothing = jax.tree.map(lambda x: jnp.zeros_like(x[:, :1]), source)
    return program.model.extend(program.params, nothing, cache._replace(memory=()), source=source)[
        1
    ]


@hardware.jit(static_argnums=0, donate_argnums=4)
def decode(
    guesses: int,
    program: Program,
    draft: Program | None,
    rules: Rules,
    state: State,
    steps: int,
    fewest: int,
) -> State:
    """Takes up to `steps` steps, while at least `fewest` rows run.

    Each step checks `guesses` tokens, which come from `draft` or else from the row itself.
    """

    def unfinished(carry: tuple[Array, State]) -> Array:
        step, (rows, *_) = carry
        return (step < steps) & ((rows.lengths < rows.ends).sum() >= fewest)

    def advance(carry: tuple[Array, State]) -> tuple[Array, State]:
        return carry[0] + 1, _step(guesses, program, draft, rules, carry[1])

    return jax.lax.while_loop(unfinished, advance, (jnp.int32(0), state))[1]


def _step(
    guesses: int, program: Program, draft: Program | None, rules: Rules, state: State
) -> State:
    rows, cache, draft_cache, tally = state
    places = rows.lengths[:, None] + jnp.arange(guesses + 1)  # of the tokens that may come
    room = jnp.minimum(rows.ends - rows.lengths, guesses + 1)
    history, guessed_from = rows.history, None
    if draft and draft_cache:
        history, guessed_from, draft_cache = _draft(guesses, draft, rules, rows, draft_cache)
    elif guesses:
        found = speculation.look_up(history, rows.lengths, guesses)
        history = _write(history, places[:, :-1], found, room)
    tokens = _window(history, cache.lengths, cache.lengths + room, guesses + 1)
    logits, after = program.model.extend(program.params, tokens, cache)
    logits, proposal = (
        gathered(logits),
        jnp.take_along_axis(history, places[:, :-1], 1, mode="clip"),
    )
    allowed, seen = _candidates(rules, logits, history, places)
    if rules.sampler.temperature is None:
        ids = likeliest(rules.sampler.penalised(allowed, seen))
        accepted = speculation.leading(ids[:, :-1] == proposal)
    else:
        scores = rules.sampler.log_probabilities(allowed, seen)
        ids, accepted = speculation.verify(_keys(rows, places), scores, proposal, guessed_from)
    unstopped = speculation.leading(~rules.stops[ids])
    count = jnp.minimum(jnp.minimum(accepted, unstopped) + 1, room)
    lengths = rows.lengths + count
    chosen = jnp.take_along_axis(logits, ids[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)
    rows = rows._replace(
        history=_write(history, places, ids, count),
        log_probabilities=_write(rows.log_probabilities, places, chosen, count),
        lengths=lengths,
        ends=jnp.where(unstopped < count, lengths, rows.ends),
    )
    if draft_cache:
        draft_cache = draft_cache._replace(lengths=jnp.minimum(draft_cache.lengths, lengths - 1))
    kept = jnp.maximum(count - 1, 0)
    more = Tally(
        room > 0, kept + ((accepted == kept) & (count < room) & (room > 0)) * bool(guesses), kept
    )
    tally = jax.tree.map(lambda total, x: total + x.sum(), tally, more)
    return State(rows, after._replace(lengths=cache.lengths + count), draft_cache, tally)


def _draft(
    guesses: int, draft: Program, rules: Rules, rows: Rows, cache: Cache
) -> tuple[Array, Float[Array, "B R V"] | None, Cache]:
    """The history with the draft's tokens, and the log-probabilities that it drew them from."""

    def guess(step: Array, carry: tuple) -> tuple:
        history, cache, kept = carry
        places = rows.lengths[:, None] + step
        live = (places[:, 0] < rows.ends) & (rows.lengths < rows.ends)
        tokens = _window(history, cache.lengths, jnp.where(live, places[:, 0], 0), 1)
        logits, cache = draft.model.extend(draft.params, tokens, cache)
        allowed, seen = _candidates(rules, gathered(logits), history, places)
        if kept is None:
            ids = likeliest(rules.sampler.penalised(allowed, seen))
        else:
            scores = rules.sampler.log_probabilities(allowed, seen)
            ids = speculation.draw(_keys(rows, places), scores, speculation.GUESS)
            kept = kept.at[:, step].set(scores[:, 0])
        return _write(history, places, ids, live & (step >= 0)), cache, kept

    shape = len(rows.lengths), guesses, len(rules.allowed)
    kept = None if rules.sampler.temperature is None else jnp.zeros(shape)
    # After a step that kept all its guesses, the draft has one more token to read.
    behind = ((rows.lengths < rows.ends) & (cache.lengths < rows.lengths - 1)).any()
    history, cache, kept = jax.lax.fori_loop(
        -behind.astype(int), guesses, guess, (rows.history, cache, kept)
    )
    return history, kept, cache


def _candidates(rules: Rules, logits: Array, history: Array, places: Array) -> tuple[Array, Any]:
    """The logits of the ids that may come, and which of them came before each place."""
    size, (rows, capacity) = len(rules.allowed), history.shape
    logits = jnp.where(rules.allowed, logits[..., :size], -jnp.inf)
    if rules.sampler.penalty is None:
        return logits, None
    first = jnp.full((rows, size), capacity).at[jnp.arange(rows)[:, None], history]
    return logits, first.min(jnp.arange(capacity), mode="drop")[:, None] < places[..., None]


def _keys(rows: Rows, places: Int[Array, "B R"]) -> Array:
    def of_row(seeds: Array, steps: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(seeds[0]), seeds[1])
        return jax.vmap(jax.random.fold_in, (None, 0))(key, steps)

    return jax.vmap(of_row)(rows.seeds, places - rows.starts[:, None])


def _window(history: Array, starts: Array, stops: Array, size: int) -> Tokens:
    places = starts[:, None] + jnp.arange(size)
    real = (places < stops[:, None]).astype(jnp.int32)
    ids = jnp.take_along_axis(history, places, 1, mode="clip")
    return Tokens(ids * real, real, jnp.arange(size) * real)


def _write(table: Array, places: Array, values: Array, counts: Array) -> Array:
    """Each row's first `counts` values."""
    places = jnp.where(jnp.arange(places.shape[1]) < counts[:, None], places, table.shape[1])
    return table.at[jnp.arange(len(table))[:, None], places].set(values, mode="drop")
