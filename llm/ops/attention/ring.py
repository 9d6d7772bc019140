"""Attention over rows that are split along the `context` axis.

In training, keys and values travel round the ring of devices. Each of the n devices holds one early
and one late stretch of the 2n in a row, so that all have the same amount of causal work. A KV cache
stays where it is, and the queries go to it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from llm.ops.attention.blockwise import ATTENDED
from llm.ops.attention.branches import merged
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.sharding import on_each_shard

AXIS = "context"


def stretches(devices: int) -> np.ndarray:
    """[devices, 2]: the numbers of each device's two stretches, the even one first."""
    pairs = [(n, 2 * devices - 1 - n) for n in range(devices)]
    return np.array([pair[::-1] if pair[0] % 2 else pair for pair in pairs], np.int32)


def dealt(tree: Any, undo: bool = False) -> Any:
    """Arrays [B, T, ...] with their positions in the ring's order, or back in their own."""

    def move(x: Array) -> Array:
        held = stretches(jax.lax.axis_size(AXIS))
        halves = jnp.split(x, 2, axis=1)
        for half in range(2):
            routes = [(int(stretch) // 2, to) for to, stretch in enumerate(held[:, half])]
            halves[half] = jax.lax.ppermute(
                halves[half], AXIS, [route[::-1] for route in routes] if undo else routes
            )
        return jnp.concatenate(halves, axis=1)

    return jax.tree.map(on_each_shard(move, ["BT"], "BT"), tree)


def attend_cache(backend: Any, q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> Array:
    """Each device has all the queries, and one run of the keys."""
    assert mask.offsets is not None
    mask = dataclasses.replace(mask, offsets=mask.offsets - jax.lax.axis_index(AXIS) * k.shape[1])
    output, log_mass = backend.forward(q, k, v, mask, scoring)
    share = jnp.exp(log_mass - jax.lax.pmax(log_mass, AXIS))
    output, mass = jax.lax.psum((output * share, share), AXIS)
    return (output / mass).astype(q.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(backend: Any, q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> Array:
    """On one device's part of rows in the ring's order."""
    return _forward(backend, q, k, v, mask, scoring)[0]


def _forward(
    backend: Any, q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring
) -> tuple[Array, tuple]:
    def visit(rows: Array, total: tuple, keys: tuple, _: None, pair: Mask) -> tuple:
        return merged(total, backend.forward(rows, keys[0], keys[1], pair, scoring)), None

    nothing = jnp.zeros(q.shape), jnp.full((*q.shape[:3], 1), -jnp.inf)
    (output, log_mass), _ = _each_pair(visit, mask, q, nothing, (k, v), None)
    output = checkpoint_name(output.astype(q.dtype), ATTENDED)
    log_mass = checkpoint_name(log_mass, ATTENDED)
    return output, (q, k, v, mask, scoring, output, log_mass)


def _backward(backend: Any, saved: tuple, doutput: Array) -> tuple:
    q, k, v, mask, scoring, output, log_mass = saved

    def visit(rows: tuple, total: tuple, keys: tuple, dkeys: tuple, pair: Mask) -> tuple:
        (q, *results), (k, v) = rows, keys
        dq, dk, dv, dscoring = backend.backward(q, k, v, pair, scoring, *results)
        more = (dq, jax.tree.map(lambda x: x[None, None], dscoring)), (dk, dv)
        return jax.tree.map(jnp.add, (total, dkeys), more)

    # The bias's gradient rides along as if it had one position in each stretch.
    zeros = jnp.zeros(q.shape), jax.tree.map(lambda x: jnp.zeros((1, 2, *x.shape)), scoring)
    rows, dkeys = (q, output, log_mass, doutput), (jnp.zeros(k.shape), jnp.zeros(v.shape))
    (dq, dscoring), dkeys = _each_pair(visit, mask, rows, zeros, (k, v), dkeys)
    dscoring = jax.tree.map(lambda x: x.sum((0, 1)), dscoring)
    return *(d.astype(q.dtype) for d in (dq, *dkeys)), None, dscoring


attend.defvjp(_forward, _backward)


def _each_pair(
    visit: Callable[..., tuple], mask: Mask, rows: Any, row_sums: Any, keys: Any, key_sums: Any
) -> tuple[Any, Any]:
    """Let each of this device's stretches of `rows` meet every stretch of `keys`.

    `visit(rows, row_sums, keys, key_sums, mask)` gives both sums anew. The keys' sums travel with
    them, and end at home.
    """
    devices, me = jax.lax.axis_size(AXIS), jax.lax.axis_index(AXIS)
    batch, length = mask.query_segments.shape
    starts = jnp.asarray(stretches(devices) * (length // 2))
    onward = [(n, (n + 1) % devices) for n in range(devices)]

    def halves(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.stack(jnp.split(x, 2, axis=1)), tree)

    own = halves(rows), halves(mask.query_segments), starts[me]

    def turn(state: tuple, _: None) -> tuple[tuple, None]:
        row_sums, key_sums, visitors = state
        arriving = jax.lax.ppermute(visitors, AXIS, onward)  # under way during the products

        def with_keys(row_sums: Any, stretch: tuple) -> tuple:
            (keys, key_segments, key_start), key_sums = stretch

            def with_rows(key_sums: Any, stretch: tuple) -> tuple:
                (rows, segments, start), row_sums = stretch
                offsets = jnp.full(batch, start - key_start)
                pair = dataclasses.replace(
                    mask, query_segments=segments, key_segments=key_segments, offsets=offsets
                )
                return visit(rows, row_sums, keys, key_sums, pair)[::-1]

            return jax.lax.scan(with_rows, key_sums, (own, row_sums))[::-1]

        row_sums, key_sums = jax.lax.scan(with_keys, row_sums, (visitors, key_sums))
        return (row_sums, jax.lax.ppermute(key_sums, AXIS, onward), arriving), None

    state = halves(row_sums), halves(key_sums), (halves(keys), *own[1:])
    *sums, _ = jax.lax.scan(turn, state, length=devices)[0]
    return jax.tree.map(lambda x: jnp.concatenate(list(x), axis=1), tuple(sums))
