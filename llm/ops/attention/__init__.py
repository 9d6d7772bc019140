"""One attention signature over several back ends.

A back end is a module with `objection`, and `attend` or the pair `forward` and `backward`.
Only the pair can serve a row that is split over devices.
"""

import dataclasses
import functools
import importlib
import logging
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from llm import hardware
from llm.errors import UserError
from llm.ops import trust
from llm.ops.attention import ring, trial
from llm.ops.attention.blockwise import ATTENDED
from llm.ops.attention.branches import InTwoPasses
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.sharding import axes_of, on_each_shard, place, shards

log = logging.getLogger(__name__)

type Backend = Literal["auto", "hopper", "tpu", "cudnn", "blockwise", "reference"]
WHOLE_ROWS_ONLY = ("cudnn", "reference")
_FASTEST_FIRST = {"gpu": ("hopper", "cudnn"), "tpu": ("tpu",)}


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
    split = mask.in_ring or (mask.offsets is not None and bool(axes_of("S", k.shape[1])))
    way: Any
    if split:
        way, t, s = (ring.attend, "T", "S") if mask.in_ring else (ring.attend_cache, "R", "S")
    else:
        placed = mask.causal or mask.window or scoring.bias  # a query must know its index
        way, t, s = attend_with, "R" if placed else "T", "R"

    def on_shard(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring) -> Array:
        return way(_choose(backend, split, q, k, mask, scoring), q, k, v, mask, scoring)

    masks = jax.tree.map(lambda _: "B", mask)
    masks = dataclasses.replace(masks, query_segments=f"B{t}", key_segments=f"B{s}")
    inputs = [f"B{t}N", f"B{s}K", f"B{s}K", masks, "RN"]
    return place(on_each_shard(on_shard, inputs, f"B{t}N")(q, k, v, mask, scoring), "BTN")


def attend_with(backend: Any, *operands: Any) -> Array:
    return backend.attend(*operands) if hasattr(backend, "attend") else _attend(backend, *operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(backend: Any, *operands: Any) -> Array:
    return backend.forward(*operands)[0]


def _forward(backend: Any, *operands: Any) -> tuple[Array, tuple]:
    output, log_mass = (checkpoint_name(x, ATTENDED) for x in backend.forward(*operands))
    return output, (*operands, output, log_mass)


def _backward(backend: Any, saved: tuple, doutput: Array) -> tuple:
    dq, dk, dv, dscoring = backend.backward(*saved, doutput)
    return dq, dk, dv, None, dscoring


_attend.defvjp(_forward, _backward)


def _choose(name: str, split: bool, q: Array, k: Array, mask: Mask, scoring: Scoring) -> Any:
    call = q, k, mask, scoring
    if name == "auto":
        fast = _FASTEST_FIRST.get(hardware.target().platform, ())
        name = next((each for each in fast if not _objection(each, split, *call)), "blockwise")
        _log_once(name)
    elif reason := _objection(name, split, *call):
        raise UserError(f"{name} attention cannot run here: {reason}; use attention: auto")
    kernel = name in ("hopper", "tpu")
    return InTwoPasses(_module(name)) if mask.branching and kernel else _module(name)


def _objection(
    name: str, split: bool, q: Array, k: Array, mask: Mask, scoring: Scoring
) -> str | None:
    if split and name in WHOLE_ROWS_ONLY:
        return "it cannot work over mesh.context"
    if k.dtype == jnp.int8 and name != "blockwise":
        return "it cannot read a quantized cache"
    if name in ("blockwise", "reference"):
        return None
    backend = _module(name)
    if (reason := backend.objection(q, k, mask, scoring)) or name == "cudnn":
        return reason
    features = mask.causal, bool(mask.window), bool(scoring.cap), bool(scoring.bias)
    variant = trial.Variant(q.shape[3], backend.is_short(q, k), *features)
    attend = functools.partial(attend_with, backend)
    return trust.objection(f"{name} attention", variant, lambda: trial.compare(attend, variant))


def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")  # Pallas is slow to import


@functools.cache
def _log_once(backend: str) -> None:
    log.info("attention: %s", backend)
