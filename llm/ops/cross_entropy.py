"""Cross-entropy against a vocabulary table, a chunk of tokens at a time.

The gradient of the logits is known as soon as they are, so the forward pass turns each chunk
straight into gradients for the hidden states and the table. Nothing is stored or recomputed.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from llm import hardware
from llm.ops.attention.scoring import soft_cap
from llm.ops.matmul import dot, project
from llm.ops.quantized import Quantized
from llm.sharding import Axes, added, axes_of, on_each_shard, place, spec_of

# Each chunk reads and writes the table's gradient, which its products must outweigh.
CPU_CHUNK, ACCELERATOR_CHUNK = 512, 4096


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
        return soft_cap(logits if self.bias is None else logits + place(self.bias, "V"), self.cap)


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
    chunk: int = 0,
) -> Losses:
    """At most `chunk` tokens' logits exist on a device at one time."""
    total, *parts = _sums(z_loss, chunk or _chunk_size(), hidden, readout, targets, weights)
    return Losses(total, *jax.lax.stop_gradient(parts))


def token_nats(
    hidden: Float[Array, "B T D"], readout: Readout, targets: Int[Array, "B T"]
) -> Float[Array, "B T 2"]:
    """Each target's loss, and how far its logit is below the likeliest token's."""
    split = axes_of("V", len(readout.table))
    if isinstance(readout.table, Quantized):
        readout = dataclasses.replace(readout, table=readout.table.whole(hidden.dtype, "VD"))

    def on_shard(hidden: Array, readout: Readout, targets: Array) -> Array:
        def of_chunk(chunk: tuple) -> Array:
            softmax = _Softmax.of(readout(chunk[0]), chunk[1], split)
            return jnp.hstack([softmax.log_z, softmax.peak]) - softmax.wanted

        nats = jax.lax.map(of_chunk, _in_chunks(_chunk_size(), hidden, targets))
        return nats.reshape(-1, 2)[: targets.size].reshape(*targets.shape, 2)

    return on_each_shard(on_shard, ["BT", "V", "BT"], "BT")(hidden, readout, targets)


class _Softmax(NamedTuple):
    """Of logits [T, V] whose vocabulary may be split over devices. Columns are for all of it."""

    odds: Array
    own_target: Array
    """Counted from this device's first token."""
    peak: Array
    mass: Array
    wanted: Array
    """The target's logit."""

    @classmethod
    def of(cls, logits: Array, target: Array, split: Axes) -> Self:
        size = logits.shape[1]
        target -= jax.lax.axis_index(split) * size if split else 0
        peak = jax.lax.pmax(logits.max(-1, keepdims=True), split)
        odds, here = jnp.exp(logits - peak), (target >= 0) & (target < size)
        wanted = jnp.where(here, jnp.take_along_axis(logits, target, -1, mode="clip"), 0)
        return cls(odds, target, peak, *jax.lax.psum((odds.sum(-1, keepdims=True), wanted), split))

    @property
    def log_z(self) -> Array:
        return self.peak + jnp.log(self.mass)


def _chunk_size() -> int:
    return CPU_CHUNK if hardware.on_cpu() else ACCELERATOR_CHUNK


def _in_chunks(most: int, *arrays: Array) -> tuple:
    """[B, T, ...] as [chunks, tokens, R], padded with zeros."""
    tokens = math.prod(arrays[0].shape[:2])
    count = -(-tokens // most)
    size = -(-tokens // count)
    padding = [(0, count * size - tokens), (0, 0)]
    return tuple(jnp.pad(x.reshape(tokens, -1), padding).reshape(count, size, -1) for x in arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sums(z_loss: float, chunk: int, *operands: Any) -> Array:
    return _forward(z_loss, chunk, *operands)[0]  # XLA drops the unused gradients


def _forward(
    z_loss: float, chunk: int, hidden: Array, readout: Readout, targets: Array, weights: Array
) -> tuple[Array, tuple[Array, Readout]]:
    rounded = dataclasses.replace(readout, table=readout.table.astype(hidden.dtype))
    on_shard = functools.partial(_on_shard, z_loss, chunk, axes_of("V", len(readout.table)))
    sums, dhidden, dreadout = on_each_shard(
        on_shard, ["BT", "V", "BT", "BT"], ("BT", "VBT", "BTV")
    )(hidden, rounded, targets, weights)
    dreadout = jax.tree.map(lambda d, x: place(added(d, 2), spec_of(x)), dreadout, readout)
    return added(sums, 2), (place(added(dhidden), spec_of(hidden)), dreadout)


def _on_shard(
    z_loss: float,
    chunk: int,
    split: Axes,
    hidden: Array,
    readout: Readout,
    targets: Array,
    weights: Array,
) -> tuple[Array, Array, Readout]:
    """The sums and gradients of some tokens, over the part of the vocabulary that `split` leaves.

    Each result has leading dimensions along which the devices' parts are to be added.
    """

    def add_chunk(dreadout: Readout, chunk: tuple) -> tuple[Readout, tuple]:
        x, target, weight = chunk
        logits = readout(x)
        odds, target, peak, mass, wanted = softmax = _Softmax.of(logits, target, split)
        log_z = softmax.log_z
        nats, squared, correct = (
            (weight * y).sum() for y in (log_z - wanted, log_z**2, wanted == peak)
        )
        hit = target == jnp.arange(logits.shape[1])
        dlogits = odds * (weight * (1 + 2 * z_loss * log_z) / mass) - jnp.where(hit, weight, 0)
        if readout.cap:
            dlogits *= 1 - (logits / readout.cap) ** 2
        dbias = None if readout.bias is None else dlogits.sum(0)
        dlogits = dlogits.astype(x.dtype)
        dx = dot("TV,VD->TD", dlogits, readout.table, dtype=x.dtype)
        more = Readout(dot("TV,TD->VD", dlogits, x), dbias, readout.cap)
        sums = jnp.stack([nats + z_loss * squared, nats, squared, correct])
        return jax.tree.map(jnp.add, dreadout, more), (sums, dx)

    chunks = _in_chunks(chunk, hidden, targets, weights)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), readout)
    dreadout, (sums, dhidden) = jax.lax.scan(add_chunk, zeros, chunks)
    dhidden = jax.lax.collapse(dhidden, 0, 2)[: targets.size].reshape(1, *hidden.shape)
    return sums.sum(0)[None, None], dhidden, jax.tree.map(lambda x: x[None, None], dreadout)


def _backward(_: float, __: int, saved: tuple[Array, Readout], dsums: Array) -> tuple:
    return *jax.tree.map(lambda x: (x * dsums[0]).astype(x.dtype), saved), None, None


_sums.defvjp(_forward, _backward)
