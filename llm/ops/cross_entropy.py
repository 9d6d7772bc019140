"""Cross-entropy against a vocabulary table, a chunk of tokens at a time.

The gradient of the logits is known as soon as they are, so the forward pass turns each chunk
straight into gradients for the hidden states and the table. Nothing is stored or recomputed.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from llm.ops.attention.scoring import soft_cap
from llm.ops.matmul import dot, project
from llm.sharding import gathered, on_each_shard


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Readout:
    """Turns hidden states into the logits of tokens or of classes."""

    table: Float[Array, "V D"]
    bias: Float[Array, "V"] | None = None
    cap: float | None = dataclasses.field(default=None, metadata={"static": True})

    def __call__(self, hidden: Float[Array, "*rows D"]) -> Float[Array, "*rows V"]:
        rows = "BT"[3 - hidden.ndim :]
        logits = project(f"{rows}D,VD->{rows}V", hidden, self.table)
        return soft_cap(logits if self.bias is None else logits + gathered(self.bias), self.cap)


class Losses(NamedTuple):
    """Weighted sums over the tokens."""

    total: Array
    """`nats + z_loss * squared_log_z`. Only this one carries a gradient."""
    nats: Array
    squared_log_z: Array
    correct: Array
    """Of the targets that are the likeliest."""


def cross_entropy(
    hidden: Float[Array, "B T D"],
    readout: Readout,
    targets: Int[Array, "B T"],
    weights: Float[Array, "B T"],
    *,
    z_loss: float,
    chunk: int,
) -> Losses:
    """At most `chunk` tokens' logits exist on a device at one time."""

    def on_shard(hidden: Array, readout: Readout, targets: Array, weights: Array) -> Array:
        count = -(-targets.size // chunk)
        size = -(-targets.size // count)

        def split(x: Array) -> Array:
            x = jax.lax.collapse(x, 0, 2)
            padding = [(0, count * size - len(x))] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(x, padding).reshape(count, size, *x.shape[1:])

        return _sums(z_loss, split(hidden), readout, split(targets), split(weights))[None]

    sums = on_each_shard(on_shard, ["B", "", "B", "B"], "B")(hidden, readout, targets, weights)
    total, *parts = sums.sum(0)
    return Losses(total, *jax.lax.stop_gradient(parts))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sums(z_loss: float, hidden: Array, readout: Readout, targets: Array, weights: Array) -> Array:
    return _forward(z_loss, hidden, readout, targets, weights)[0]  # XLA drops the unused gradients


def _forward(
    z_loss: float, hidden: Array, readout: Readout, targets: Array, weights: Array
) -> tuple[Array, tuple[Array, Readout]]:
    rounded = dataclasses.replace(readout, table=readout.table.astype(hidden.dtype))

    def add_chunk(dreadout: Readout, chunk: tuple) -> tuple[Readout, tuple]:
        x, target, weight = chunk
        logits = rounded(x)
        peak, wanted = logits.max(-1, keepdims=True), jnp.take_along_axis(logits, target, -1)
        odds = jnp.exp(logits - peak)
        mass = odds.sum(-1, keepdims=True)
        log_z = peak + jnp.log(mass)
        nats, squared, correct = (
            (weight * y).sum() for y in (log_z - wanted, log_z**2, wanted == peak)
        )
        hit = target == jnp.arange(logits.shape[1])
        dlogits = odds * (weight * (1 + 2 * z_loss * log_z) / mass) - jnp.where(hit, weight, 0)
        if readout.cap:
            dlogits *= 1 - (logits / readout.cap) ** 2
        dbias = None if readout.bias is None else dlogits.sum(0)
        dlogits = dlogits.astype(x.dtype)
        dx = dot("TV,VD->TD", dlogits, rounded.table).astype(x.dtype)
        more = Readout(dot("TV,TD->VD", dlogits, x), dbias, readout.cap)
        sums = jnp.stack([nats + z_loss * squared, nats, squared, correct])
        return jax.tree.map(jnp.add, dreadout, more), (sums, dx)

    chunks: tuple = (hidden, targets[..., None], weights[..., None])
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), readout)
    dreadout, (sums, dhidden) = jax.lax.scan(add_chunk, zeros, chunks)
    return sums.sum(0), (dhidden, dreadout)


def _backward(_: float, saved: tuple[Array, Readout], dsums: Array) -> tuple:
    return *jax.tree.map(lambda x: (x * dsums[0]).astype(x.dtype), saved), None, None


_sums.defvjp(_forward, _backward)
