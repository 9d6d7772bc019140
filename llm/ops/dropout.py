"""Dropout whose mask belongs to the token, so that no mesh or micro-batch size changes it."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32


def dropout(
    x: Float[Array, "B T D"], rate: float, noise: UInt32[Array, "B T"] | None, site: Array | int
) -> Array:
    """`noise` is a random number for each token, or None outside training."""
    if not rate or noise is None:
        return x
    places = jnp.uint32(site) * x.shape[-1] + jnp.arange(x.shape[-1], dtype=jnp.uint32)
    kept = scramble(noise[..., None] + scramble(places)) >= jnp.uint32(int(rate * 2**32))
    return jnp.where(kept, x / (1 - rate), 0)


def scramble(x: Array) -> Array:
    """MurmurHash3's finaliser. It fuses into its neighbours, where `jax.random` costs a pass.

    Checkpoints' digests are made of it, so it can never change.
    """
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16
