"""Top-k routing, and the statistics that keep it balanced."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from llm.sharding import on_each_shard


class Routing(NamedTuple):
    """Means over each row's real tokens, so that no way of splitting a batch changes them."""

    balance: Float[Array, "B"]
    """1 if the row is spread evenly, and E / k if it is all on the same k experts."""
    squared_log_z: Float[Array, "B"]
    load: Float[Array, "B E"]
    """Each expert's part of the assignments, relative to an even part."""


class Choice(NamedTuple):
    experts: Int[Array, "B T R"]
    """Padding goes to number E, which is no expert."""
    gates: Float[Array, "B T R"]


def route(
    logits: Float[Array, "B T E"], real: Bool[Array, "B T"], active: int, normalise: bool
) -> tuple[Choice, Routing]:
    count = logits.shape[-1]
    best = on_each_shard(lambda x: jax.lax.top_k(x, active)[1], ["BT"], "BT")
    experts = best(jax.lax.stop_gradient(logits))
    probabilities, chosen = jax.nn.softmax(logits), experts[..., None] == jnp.arange(count)
    gates = (probabilities[:, :, None] * chosen).sum(-1)
    if normalise:
        gates /= gates.sum(-1, keepdims=True)
    share = real / jnp.maximum(real.sum(-1, keepdims=True), 1)
    load = (share[..., None] * chosen.sum(2)).sum(1) * count / active
    balance = (load * (share[..., None] * probabilities).sum(1)).sum(-1)
    squared_log_z = (share * jax.nn.logsumexp(logits, -1) ** 2).sum(-1)
    choice = Choice(jnp.where(real[..., None], experts, count), gates)
    return choice, Routing(balance, squared_log_z, load)
