"""Top-k routing, and the statistics that keep it balanced."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class Routing(NamedTuple):
    """Means over each row's real tokens, so that no way of splitting a batch changes them."""

    balance: Float[Array, "B"]
    """1 if the row is spread evenly, and E / k if it is all on the same k experts."""
    squared_log_z: Float[Array, "B"]
    load: Float[Array, "B E"]
    """Each expert's part of the assignments, relative to an even part."""


def route(
    logits: Float[Array, "B T E"], real: Bool[Array, "B T"], active: int, normalise: bool
) -> tuple[Float[Array, "B T E"], Routing]:
    """Each token's weight on each expert. No token is dropped, and padding has no weight."""
    experts = logits.shape[-1]
    probabilities = jax.nn.softmax(logits)
    chosen = jax.nn.one_hot(jax.lax.top_k(logits, active)[1], experts).sum(-2)
    gates = probabilities * chosen
    if normalise:
        gates /= gates.sum(-1, keepdims=True)
    share = real / jnp.maximum(real.sum(-1, keepdims=True), 1)
    load = (share[..., None] * chosen).sum(1) * experts / active
    balance = (load * (share[..., None] * probabilities).sum(1)).sum(-1)
    squared_log_z = (share * jax.nn.logsumexp(logits, -1) ** 2).sum(-1)
    return gates * real[..., None], Routing(balance, squared_log_z, load)
