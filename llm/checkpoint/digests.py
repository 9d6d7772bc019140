"""Digests that show whether a checkpoint still holds what was saved."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from llm.ops.dropout import scramble
from llm.sharding import in_turn


def of_arrays(arrays: Mapping[str, Any]) -> dict[str, int]:
    """Taken where the arrays lie, so they cover the whole way to the disk and back, on any mesh."""
    return {name: int(value) for name, value in in_turn(_checksum, dict(arrays)).items()}


@jax.jit
def _checksum(x: jax.Array) -> jax.Array:
    """`scramble` is one-to-one, so a change in one element always shows."""
    bits = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)
    place = jnp.uint32(0)
    for size in x.shape:
        place = place[..., None] * jnp.uint32(size) + jnp.arange(size, dtype=jnp.uint32)
    return scramble(bits + place * jnp.uint32(0x9E3779B1)).sum(dtype=jnp.uint32)


def of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def seal(values: Mapping[str, Any]) -> str:
    """Of a manifest's other entries, however its text is laid out."""
    others = {key: value for key, value in values.items() if key != "seal"}
    return of_bytes(json.dumps(others, sort_keys=True).encode())
