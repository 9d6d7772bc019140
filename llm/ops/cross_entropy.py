"""Cross-entropy against a vocabulary table, a chunk of tokens at a time.

The gradient of the logits is known as soon as they are, so the forward pass turns each chunk
straight into gradients for the hidden states and the table. Nothing is stored or recomputed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from llm.ops.matmul import dot
from llm.sharding import on_each_shard


class Losses(NamedTuple):
    """Weighted sums over the tokens."""

    total: Array
    """`nats + z_loss * squared_log_z`. Only this one carries a gradient."""
    nats: Array
    squared_log_z: Array


def cross_entropy(
    hidden: Float[Array, "B T D"],
    table: Float[Array, "V D"],
    targets: Int[Array, "B T"],
    weights: Float[Array, "B T"],
    *,
    z_loss: float,
    chunk: int,
) -> Losses:
    """At most `chunk` tokens' logits exist on a device at one time."""

    def on_shard(hidden: Array, table: Array, targets: Array, weights: Array) -> Array:
        count = -(-targets.size // chunk)
        size = -(-targets.size // count)

        def split(x: Array) -> Array:
            x = jax.lax.collapse(x, 0, 2)
            padding = [(0, count * size - len(x))] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(x, padding).reshape(count, size, *x.shape[1:])

        return _sums(z_loss, split(hidden), table, split(targets), split(weights))[None]

    sums = on_each_shard(on_shard, ["B", "", "B", "B"], "B")(hidden, table, targets, weights)
    total, *parts = sums.sum(0)
    return Losses(total, *jax.lax.stop_gradient(parts))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sums(z_loss: float, hidden: Array, table: Array, targets: Array, weights: Array) -> Array:
    return _forward(z_loss, hidden, table, targets, weights)[0]  # XLA drops the unused gradients


def _forward(
    z_loss: float, hidden: Array, table: Array, targets: Array, weights: Array
) -> tuple[Array, tuple[Array, Array]]:
    rounded = table.astype(hidden.dtype)

    def add_chunk(dtable: Array, chunk: tuple) -> tuple[Array, tuple]:
        x, target, weight = chunk
        logits = dot("TD,VD->TV", x, rounded)
        peak = logits.max(-1, keepdims=True)
        odds = jnp.exp(logits - peak)
        mass = odds.sum(-1, keepdims=True)
        log_z = peak + jnp.log(mass)
        nats = (weight * (log_z - jnp.take_along_axis(logits, target, -1))).sum()
        squared = (weight * log_z**2).sum()
        hit = target == jnp.arange(len(table))
        dlogits = odds * (weight * (1 + 2 * z_loss * log_z) / mass) - jnp.where(hit, weight, 0)
        dlogits = dlogits.astype(x.dtype)
        dx = dot("TV,VD->TD", dlogits, rounded).astype(x.dtype)
        sums = jnp.stack([nats + z_loss * squared, nats, squared])
        return dtable + dot("TV,TD->VD", dlogits, x), (sums, dx)

    chunks: tuple = (hidden, targets[..., None], weights[..., None])
    dtable, (sums, dhidden) = jax.lax.scan(add_chunk, jnp.zeros(table.shape), chunks)
    return sums.sum(0), (dhidden, dtable.astype(table.dtype))


def _backward(_: float, saved: tuple[Array, Array], dsums: Array) -> tuple[Array | None, ...]:
    return *((gradient * dsums[0]).astype(gradient.dtype) for gradient in saved), None, None


_sums.defvjp(_forward, _backward)
