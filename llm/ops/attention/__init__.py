"""One attention signature over several back ends."""

import functools
import logging
from collections.abc import Callable
from typing import Literal

from jaxtyping import Array, Float

from llm.errors import UserError
from llm.ops.attention import blockwise, cudnn, reference
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.sharding import on_each_shard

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
    if backend == "auto":
        backend = "blockwise" if cudnn.objection(q, mask, scoring) else "cudnn"
        _log_once(backend)
    elif backend == "cudnn" and (reason := cudnn.objection(q, mask, scoring)):
        raise UserError(f"cudnn attention cannot run here: {reason}; use attention: auto")
    return on_each_shard(_BACKENDS[backend], ["B", "B", "B", "B", ""], "B")(q, k, v, mask, scoring)


@functools.cache
def _log_once(backend: str) -> None:
    log.info("attention: %s", backend)
