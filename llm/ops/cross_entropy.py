"""Cross-entropy against a vocabulary table, a chunk of tokens at a time.

The gradient of the logits is known as soon as they are, so the forward pass turns each chunk
straight into gradients for the hidden states and the table. Nothing is stored or recomputed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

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
    temperature: float = dataclasses.field(default=1.0, metadata={"static": True})
    ban: Float[Array, "V"] | None = None
    """Added last, to rule tokens out. It has no gradient."""

    def __call__(self, hidden: Float[Array, "*rows D"]) -> Float[Array, "*rows V"]:
        rows = "BT"[3 - hidden.ndim :]
        logits = project(f"{rows}D,VD->{rows}V", hidden, self.table)
        logits = logits if self.bias is None else logits + place(self.bias, "V")
        logits = soft_cap(logits, self.cap) / self.temperature
        return logits if self.ban is None else logits + place(self.ban, "V")

    def unpacked(self, dtype: Any) -> Self:
        if not isinstance(self.table, Quantized):
            return self
        return dataclasses.replace(self, table=self.table.whole(dtype, "VD"))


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
    sparse: bool = False,
) -> Losses:
    """At most `chunk` tokens' logits exist on a device at one time.

    If `sparse`, tokens of weight zero cost nothing.
    """
    method = _Method(z_loss, chunk or _chunk_size(sparse), sparse)
    total, *parts = _sums(method, hidden, readout.unpacked(hidden.dtype), targets, weights)
    return Losses(total, *jax.lax.stop_gradient(parts))


def token_nats(
    hidden: Float[Array, "B T D"], readout: Readout, targets: Int[Array, "B T"]
) -> Float[Array, "B T 2"]:
    """Each target's loss, and how far its logit is below the likeliest token's."""

    def measure(_: Array, softmax: _Softmax, __: Axes) -> Array:
        return jnp.hstack([softmax.log_z, softmax.peak]) - softmax.wanted

    return _each_token(measure, hidden, readout.unpacked(hidden.dtype), targets, None)


def log_probabilities(
    hidden: Float[Array, "B T D"],
    readout: Readout,
    targets: Int[Array, "B T"],
    wanted: Bool[Array, "B T"],
) -> tuple[Float[Array, "B T"], Float[Array, "B T"]]:
    """Of the wanted targets, with the entropy there, which has no gradient. The rest are 0.

    What each is worth is not known yet, so the backward pass makes the logits again.
    """
    found = _log_probabilities(hidden, readout.unpacked(hidden.dtype), targets, wanted)
    return jnp.where(wanted, found[..., 0], 0), jax.lax.stop_gradient(found[..., 1]) * wanted


@jax.custom_vjp
def _log_probabilities(hidden: Array, readout: Readout, targets: Array, wanted: Array) -> Array:
    def measure(logits: Array, softmax: _Softmax, split: Axes) -> Array:
        gaps = (softmax.odds * (softmax.peak - logits)).sum(-1, keepdims=True)
        entropy = jnp.log(softmax.mass) + jax.lax.psum(gaps, split) / softmax.mass
        return jnp.hstack([softmax.wanted - softmax.log_z, entropy])

    return _each_token(measure, hidden, readout, targets, wanted)


def _pull_back(saved: tuple, dfound: Array) -> tuple:
    method = _Method(0.0, _chunk_size(sparse=True), sparse=True)
    hidden, readout, targets = saved
    _, gradients = _forward(method, hidden, readout, targets, -dfound[..., 0])
    return *gradients, None, None


_log_probabilities.defvjp(lambda *given: (_log_probabilities(*given), given[:3]), _pull_back)


def _each_token(
    measure: Callable[..., Array], hidden: Array, readout: Readout, *columns: Array | None
) -> Array:
    split = axes_of("V", len(readout.table))

    def on_shard(hidden: Array, readout: Readout, columns: tuple) -> Array:
        def of_chunk(_: None, chunk: tuple) -> tuple[None, Array]:
            logits = readout(chunk[0])
            return None, measure(logits, _Softmax.of(logits, chunk[1], split), split)

        targets, wanted = columns
        size = _chunk_size(wanted is not None)
        return _scan_tokens(of_chunk, None, size, wanted, hidden, targets)[1]

    rounded = dataclasses.replace(readout, table=readout.table.astype(hidden.dtype))
    return on_each_shard(on_shard, ["BT", "V", "BT"], "BT")(hidden, rounded, columns)


class _Method(NamedTuple):
    z_loss: float
    chunk: int
    sparse: bool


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


def _chunk_size(sparse: bool) -> int:
    """A sparse pass wastes part of its last chunk."""
    return (CPU_CHUNK if hardware.on_cpu() else ACCELERATOR_CHUNK) // (2 if sparse else 1)


def _scan_tokens[T](
    step: Callable[[T, tuple], tuple[T, Array]],
    carry: T,
    most: int,
    wanted: Array | None,
    *arrays: Array,
) -> tuple[T, Array]:
    """A scan over chunks [tokens, R] of arrays [B, T, ...], as far as any tokens are `wanted`."""
    tokens = math.prod(shape := arrays[0].shape[:2])
    count = -(-tokens // most)
    size = -(-tokens // count)
    order: Any = slice(None) if wanted is None else jnp.argsort(~wanted.ravel())
    padding = [(0, count * size - tokens), (0, 0)]
    chunks = tuple(
        jnp.pad(x.reshape(tokens, -1)[order], padding).reshape(count, size, -1) for x in arrays
    )
    if wanted is None:
        carry, results = jax.lax.scan(step, carry, chunks)
        return carry, jax.lax.collapse(results, 0, 2)[:tokens].reshape(*shape, -1)

    def visit(n: Array, state: tuple[T, Array]) -> tuple[T, Array]:
        carry, result = step(state[0], tuple(x[n] for x in chunks))
        return carry, state[1].at[n].set(result)

    like = jax.eval_shape(step, carry, tuple(x[0] for x in chunks))[1]
    start = carry, jnp.zeros((count, *like.shape), like.dtype)
    carry, results = jax.lax.fori_loop(0, -(-wanted.sum() // size), visit, start)
    return carry, jax.lax.collapse(results, 0, 2)[jnp.argsort(order)].reshape(*shape, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sums(method: _Method, *operands: Any) -> Array:
    return _forward(method, *operands)[0]  # XLA drops the unused gradients


def _forward(
    method: _Method, hidden: Array, readout: Readout, targets: Array, weights: Array
) -> tuple[Array, tuple[Array, Readout]]:
    rounded = dataclasses.replace(readout, table=readout.table.astype(hidden.dtype))
    on_shard = functools.partial(_on_shard, method, axes_of("V", len(readout.table)))
    sums, dhidden, dreadout = on_each_shard(
        on_shard, ["BT", "V", "BT", "BT"], ("BT", "VBT", "BTV")
    )(hidden, rounded, targets, weights)
    dreadout = jax.tree.map(
        lambda d, x: place(added(d, 2), spec_of(x)).astype(x.dtype), dreadout, readout
    )
    return added(sums, 2), (place(added(dhidden), spec_of(hidden)), dreadout)


def _on_shard(
    method: _Method, split: Axes, hidden: Array, readout: Readout, targets: Array, weights: Array
) -> tuple[Array, Array, Readout]:
    """The sums and gradients of some tokens, over the part of the vocabulary that `split` leaves.

    Each result has leading dimensions along which the devices' parts are to be added.
    """
    z_loss, temperature = method.z_loss, readout.temperature

    def add_chunk(totals: tuple, chunk: tuple) -> tuple[tuple, Array]:
        x, target, weight = chunk
        logits = readout(x)
        odds, target, peak, mass, wanted = softmax = _Softmax.of(logits, target, split)
        log_z = softmax.log_z
        nats, squared, correct = (
            (weight * y).sum() for y in (log_z - wanted, log_z**2, wanted == peak)
        )
        hit = target == jnp.arange(logits.shape[1])
        dlogits = odds * (weight * (1 + 2 * z_loss * log_z) / mass) - jnp.where(hit, weight, 0)
        dlogits /= temperature
        if readout.cap:
            dlogits *= 1 - (logits * temperature / readout.cap) ** 2
        dbias = None if readout.bias is None else dlogits.sum(0)
        dlogits = dlogits.astype(x.dtype)
        dx = dot("TV,VD->TD", dlogits, readout.table, dtype=x.dtype)
        more = dataclasses.replace(zeros[1], table=dot("TV,TD->VD", dlogits, x), bias=dbias)
        sums = jnp.stack([nats + z_loss * squared, nats, squared, correct])
        return jax.tree.map(jnp.add, totals, (sums, more)), dx

    zeros = jnp.zeros(4), jax.tree.map(lambda x: jnp.zeros(x.shape), readout)
    wanted = weights != 0 if method.sparse else None
    totals, dhidden = _scan_tokens(add_chunk, zeros, method.chunk, wanted, hidden, targets, weights)
    sums, dreadout = jax.tree.map(lambda x: x[None, None], totals)
    return sums, dhidden[None], dreadout


def _backward(_: _Method, saved: tuple[Array, Readout], dsums: Array) -> tuple:
    return *jax.tree.map(lambda x: (x * dsums[0]).astype(x.dtype), saved), None, None


_sums.defvjp(_forward, _backward)
