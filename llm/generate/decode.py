"""Prefill, and the jitted loop that decodes a ragged batch over the KV cache."""

import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from llm.errors import UserError
from llm.generate.sampling import Sampling
from llm.model.transformer import Transformer
from llm.model.weights import Params
from llm.ops.attention.blockwise import block_size
from llm.ops.kv_cache import Cache
from llm.sharding import gathered
from llm.tokens import Tokens


class Rules(NamedTuple):
    allowed: Bool[np.ndarray, "V"]
    stops: Bool[np.ndarray, "V"]
    keys: Key[Array, "B"]
    """One for each row, so that a row's draws do not depend on its neighbours."""


class _State(NamedTuple):
    """Only the keys and values are split over a mesh."""

    cache: Cache
    logits: Float[Array, "B V"]
    output: Int[Array, "B S"]
    """-1 where nothing has been generated."""
    running: Bool[Array, "B"]


def decode(
    model: Transformer,
    params: Params,
    prompts: Sequence[Sequence[int]],
    limit: int,
    sampling: Sampling,
    rules: Rules,
    capacity: int | None = None,
) -> tuple[list[list[int]], float]:
    """Each prompt's new ids, up to and with a stop token, and the seconds that the loop took."""
    source = None
    if model.config.encoder_layers:
        source = padded(model, prompts)
        prompts = [[model.config.start_id]] * len(prompts)
    longest = max(map(len, prompts))
    model.config.check_length(longest + limit)
    capacity = capacity or bucket(longest + limit, block_size())
    if longest + limit > capacity:
        raise UserError(f"{longest} tokens and {limit} new ones overflow a cache of {capacity}")
    state = _prefill(model, capacity, params, padded(model, prompts), source, limit)
    loop = functools.partial(_loop, model, sampling, params, rules)
    state = jax.block_until_ready(loop(state, 0))  # compiles, and takes no step
    started = time.perf_counter()
    output = np.asarray(loop(state, limit).output)
    return [row[row >= 0].tolist() for row in output], time.perf_counter() - started


def padded(model: Transformer, rows: Sequence[Sequence[int]]) -> Tokens:
    model.config.check_length(longest := max(map(len, rows)))
    return Tokens.padded(rows, bucket(longest, 16))


def bucket(length: int, smallest: int) -> int:
    """Rounds up to one of four sizes an octave, so that new lengths rarely compile."""
    step = max(smallest, 1 << max(0, length.bit_length() - 3))
    return max(1, -(-length // step)) * step


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prefill(
    model: Transformer,
    capacity: int,
    params: Params,
    tokens: Tokens,
    source: Tokens | None,
    limit: int,
) -> _State:
    rows, lengths = len(tokens.ids), tokens.segments.sum(-1)
    cache = model.empty_cache(rows, capacity)._replace(final_lengths=lengths + limit)
    last = jnp.maximum(lengths - 1, 0)[:, None]
    logits, cache = model.extend(params, tokens, cache, source=source, picks=last)
    output = jnp.full((rows, capacity), -1, jnp.int32)
    return _State(cache, gathered(logits)[:, 0], output, cache.lengths > 0)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def _loop(
    model: Transformer, sampling: Sampling, params: Params, rules: Rules, state: _State, limit: int
) -> _State:
    def unfinished(carry: tuple[Array, _State]) -> Array:
        return (carry[0] < limit) & carry[1].running.any()

    def advance(carry: tuple[Array, _State]) -> tuple[Array, _State]:
        step, state = carry
        scores = sampling.log_probabilities(jnp.where(rules.allowed, state.logits, -jnp.inf))
        keys = jax.vmap(jax.random.fold_in, (0, None))(rules.keys, step)
        ids = (
            jax.vmap(jax.random.categorical)(keys, scores)
            if sampling.temperature
            else scores.argmax(-1)
        )
        output = state.output.at[:, step].set(jnp.where(state.running, ids, -1))
        running = state.running & ~rules.stops[ids]
        column = ids[:, None]
        tokens = Tokens(column, running[:, None].astype(jnp.int32), jnp.zeros_like(column))
        logits, cache = model.extend(params, tokens, state.cache)
        return step + 1, _State(cache, gathered(logits)[:, 0], output, running)

    return jax.lax.while_loop(unfinished, advance, (jnp.int32(0), state))[1]
