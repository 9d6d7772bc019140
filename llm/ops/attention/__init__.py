"""One attention signature over several back ends."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from llm.errors import UserError
from llm.ops.attention import blockwise, cudnn, reference, ring
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.sharding import axes_of, on_each_shard, place, shards

log = logging.getLogger(__name__)

type Backend = Literal["auto", "cudnn", "blockwise", "reference"]
_BACKENDS: dict[str, Callable[..., Array]] = {
    "cudnn": cudnn.attend,
    "blockwise": blockwise.attend,
    "reference": reference.attend,
}


def attention(
    q: Float[Array, "B T N H"],
    k: Float[Array, "B S K H"],
    v: Float[Array, "B S K H"],
    mask: Mask,
    scoring: Scoring,
    backend: Backend = "auto",
) -> Float[Array, "B T N H"]:
    """Query head n reads KV head n // G."""
    # Each device needs whole KV heads, so too few of them are repeated.
    kv_heads, parts = k.shape[2], shards(axes_of("N", q.shape[2]))
    if kv_heads % parts:
        repeat = functools.partial(jnp.repeat, repeats=parts // math.gcd(kv_heads, parts), axis=2)
        k, v = map(on_each_shard(repeat, ["BS"], "BS"), (k, v))
    if mask.in_ring or (mask.offsets is not None and axes_of("S", k.shape[1])):
        if backend not in ("auto", "blockwise"):
            raise UserError(
                f"{backend} attention cannot run over mesh.context; use attention: auto"
            )
        attend, t, s = (ring.attend, "T", "S") if mask.in_ring else (ring.attend_cache, "R", "S")
    else:
        placed = mask.causal or mask.window or scoring.bias  # a query must know its index
        attend, t, s = _BACKENDS[_choose(backend, q, mask, scoring)], "R" if placed else "T", "R"
    offsets = None if mask.offsets is None else "B"
    masks = Mask(f"B{t}", f"B{s}", offsets, mask.causal, mask.window, mask.in_ring)  # type: ignore[arg-type]
    inputs = [f"B{t}N", f"B{s}K", f"B{s}K", masks, "RN"]
    return place(on_each_shard(attend, inputs, f"B{t}N")(q, k, v, mask, scoring), "BTN")


def _choose(backend: Backend, q: Array, mask: Mask, scoring: Scoring) -> str:
    if backend == "auto":
        backend = "blockwise" if cudnn.objection(q, mask, scoring) else "cudnn"
        _log_once(backend)
    elif backend == "cudnn" and (reason := cudnn.objection(q, mask, scoring)):
        raise UserError(f"cudnn attention cannot run here: {reason}; use attention: auto")
    return backend


@functools.cache
def _log_once(backend: str) -> None:
    log.info("attention: %s", backend)
