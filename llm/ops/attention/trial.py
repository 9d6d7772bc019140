"""A small problem on which a kernel is compared with the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from llm.ops.attention import reference
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.positions import SlopeBias


class Variant(NamedTuple):
    """What makes one compiled kernel differ from another."""

    head_size: int = 64
    short: bool = False
    causal: bool = True
    windowed: bool = False
    capped: bool = False
    biased: bool = False


def compare(
    attend: Callable[..., jax.Array], variant: Variant, keys: int = 1100
) -> tuple[Any, Any]:
    """Outputs and gradients, on packed, padded and offset rows whose lengths fit no block."""
    random, length = np.random.default_rng(0), 3 if variant.short else keys - 70
    shapes = [(2, n, heads, variant.head_size) for n, heads in [(length, 4)] * 2 + [(keys, 2)] * 2]
    doutput, *inputs = (jnp.asarray(random.normal(size=shape), jnp.bfloat16) for shape in shapes)
    ends = np.array([[0.01, 0.1, 1], [0.45, 0.5, 0.9]]) * keys
    segments = np.int32(((np.arange(keys) >= ends[..., None]).sum(1) + 1) % 4)
    offsets = np.int32([keys - length, 0.9 * keys - 2 if variant.short else 0])
    own = np.stack([row[at : at + length] for row, at in zip(segments, offsets, strict=True)])
    mask = Mask(own, segments, offsets, variant.causal, keys // 3 if variant.windowed else None)  # type: ignore[arg-type]
    bias = SlopeBias.alibi(4) if variant.biased else None
    scoring = Scoring(2 * variant.head_size**-0.5, 3.0 if variant.capped else None, bias)

    @jax.jit(static_argnums=(0, 1))
    def results(attend: Callable[..., jax.Array], dtype: Any, inputs: list, mask: Mask) -> Any:
        rounded = (x.astype(dtype) for x in inputs)
        output, pull = jax.vjp(lambda *qkv: attend(*qkv, mask, scoring), *rounded)
        return output, pull(doutput.astype(dtype))

    return results(attend, jnp.bfloat16, inputs, mask), results(
        reference.attend, jnp.float32, inputs, mask
    )
