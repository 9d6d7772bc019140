"""Guessing tokens ahead, keeping the right ones, and judging whether that pays."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from llm import hardware
from llm.model.cost import active_parameter_count, parameter_count
from llm.model.transformer import Program
from llm.ops import matvec
from llm.ops.quantized import Quantized

TOKEN, GUESS, VERDICT = range(3)
"""The independent draws that are made for one place."""

_LONGEST_MATCH = 8


def draw(keys: Key[Array, "B R"], scores: Float[Array, "B R V"], purpose: int) -> Int[Array, "B R"]:
    """By inverting the distribution, in two levels: noise for every id would cost far more."""

    def pick(odds: Array, share: Array) -> Array:
        below = odds.cumsum() <= share * odds.sum()
        places = jnp.arange(len(odds))
        last = places.max(where=odds > 0, initial=0)  # rounding must not give an id of no mass
        return places.min(where=~below & (odds > 0), initial=last)

    def one(key: Array, scores: Array) -> Array:
        shares = jax.random.uniform(jax.random.fold_in(key, purpose), (2,))
        odds = jnp.pad(jnp.exp(scores - scores.max()), (0, -len(scores) % 256)).reshape(-1, 256)
        block = pick(odds.sum(-1), shares[0])
        return 256 * block + pick(odds[block], shares[1])

    return jax.vmap(jax.vmap(one))(keys, scores)


def leading(flags: Bool[Array, "B R"]) -> Int[Array, "B"]:
    """How many are set before the first that is not."""
    count = flags.shape[1]
    return jnp.where(flags, count, jnp.arange(count)).min(-1, initial=count)


def verify(
    keys: Key[Array, "B R+1"],
    scores: Float[Array, "B R+1 V"],
    proposal: Int[Array, "B R"],
    guessed_from: Float[Array, "B R V"] | None,
) -> tuple[Int[Array, "B R+1"], Int[Array, "B"]]:
    """Tokens that follow `scores` exactly, up to one past the accepted guesses; and their number.

    A guess stays with probability min(1, p / q). A refused one is drawn again from what p has above
    q. A guess that was not drawn needs no such care: it stays if the model draws it too.
    """
    if guessed_from is None:
        ids = draw(keys, scores, TOKEN)
        return ids, leading(ids[:, :-1] == proposal)
    wanted = scores[:, :-1]
    ratios = jnp.take_along_axis(wanted - guessed_from, proposal[..., None], -1)[..., 0]
    luck = jax.vmap(jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, VERDICT))))
    kept = luck(keys[:, :-1]) < jnp.exp(ratios)
    excess = jnp.maximum(jnp.exp(wanted) - jnp.exp(guessed_from), 0)
    rest = jnp.where(excess.any(-1, keepdims=True), jnp.log(excess), wanted)
    ids = draw(keys, jnp.concatenate([rest, scores[:, -1:]], 1), TOKEN)
    return ids.at[:, :-1].set(jnp.where(kept, proposal, ids[:, :-1])), leading(kept)


def look_up(history: Int[Array, "B S"], lengths: Array, count: int) -> Int[Array, "B R"]:
    """What followed the longest, and then the latest, earlier occurrence of a row's last tokens."""
    places, ends = jnp.arange(history.shape[1]), lengths[:, None]
    matching, matched = places < ends, jnp.zeros_like(history)
    for back in range(1, _LONGEST_MATCH + 1):
        last = jnp.take_along_axis(history, ends - back, 1, mode="clip")
        matching &= (places >= back) & (jnp.roll(history, back, 1) == last)
        matched += matching
    start = (matched * len(places) + places * (places < ends)).argmax(-1, keepdims=True)
    # An occurrence that runs into the end is a repetition, which goes on.
    return jnp.take_along_axis(history, start + jnp.arange(count) % jnp.maximum(ends - start, 1), 1)


def is_repeating(ids: np.ndarray) -> bool:
    """Whether `look_up` would have been right about the last few tokens."""
    return ids[-_LONGEST_MATCH:].tobytes() in ids[:-1].tobytes()


class Pacer:
    """Pauses speculation for many times as long as it has just wasted.

    It counts and does not time, so that a seed always gives the same text, in every process.
    """

    _TRIAL, _TRUST = 2.5, 8
    """The plain steps' time that it may waste at first, and after it has done well."""

    def __init__(self, model: Program, draft: Program | None, guesses: int) -> None:
        self._model, self._draft, self._guesses = model, draft, guesses
        self.pause = 0
        """The plain steps to take next."""
        self._credit, self._patience = self._TRIAL, 12

    @property
    def steps(self) -> int:
        """In the next stretch of speculation."""
        return 3 if self._credit >= self._TRUST else 1

    def record(self, rows: int, gain: float) -> None:
        """`gain` is the mean number of tokens that a row got from a step."""
        plain, cost = (_step_cost(self._model, rows * n) for n in (1, self._guesses + 1))
        cost += self._guesses * _step_cost(self._draft, rows) if self._draft else 0
        self._credit = min(self._credit + self.steps * (gain - cost / plain), self._TRUST)
        if self._credit == self._TRUST:
            self._patience = 6
        elif self._credit < 0:
            catching_up = _step_cost(self._draft, 64 * rows) / plain if self._draft else 0
            self.pause = round((self._TRIAL - self._credit + catching_up) * self._patience)
            self._credit, self._patience = self._TRIAL, min(2 * self._patience, 24)


def _step_cost(program: Program, tokens: int) -> float:
    """In the time that reading one 16-bit weight takes."""
    model, packed = program.model.config, isinstance(program.params["embedding"], Quantized)
    total, active = parameter_count(model), active_parameter_count(model)
    missed = 1 - model.experts.active / model.experts.count if model.experts else 0
    read = total - (total - active) * missed ** (tokens - 1)
    if not hardware.on_cpu():
        return read + active * tokens / 250
    if tokens <= (matvec.MOST_ROWS if packed else 1):
        return tokens * active * (0.7 if packed else 1)
    return read * (2.6 if packed else 1.8) + active * tokens / 40  # products repack their weights
