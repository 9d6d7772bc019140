"""Attention maps, hidden states and the experts' load, which layers record only when asked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from llm.errors import UserError
from llm.model.transformer import Transformer
from llm.model.weights import Params
from llm.tokens import Tokens

MAX_BYTES = 4 << 30


class Inside(NamedTuple):
    """Of one text. The keys are `encoder` and `decoder`, and for attention also `cross`."""

    ids: dict[str, list[int]]
    attention: dict[str, np.ndarray]
    """[layers, heads, queries, keys]. Empty unless it was asked for."""
    states: dict[str, np.ndarray]
    """[layers + 1, tokens, width]: each layer's input, and then the stack's normalised output."""
    expert_load: np.ndarray | None
    """[layers with experts, experts]. 1 is an even share."""


def look_inside(
    model: Transformer, params: Params, rows: Sequence[list[int]], maps: bool
) -> Inside:
    """`rows` is one text, or an encoder-decoder's source and target."""
    config, longest = model.config, max(map(len, rows))
    config.check_length(longest)
    first, last = len(rows[0]), len(rows[-1])
    pairs = config.encoder_layers * first**2 + config.layers * last * sum(map(len, rows))
    states = (config.encoder_layers * first + config.layers * last) * config.width
    if (size := 4 * (states + maps * config.heads * pairs)) > MAX_BYTES:
        raise UserError(
            f"looking inside at {longest:,} tokens takes {size / 2**30:,.1f} GiB, and the limit "
            f"is {MAX_BYTES >> 30}; shorten the text"
        )
    *source, tokens = (Tokens.padded([row], len(row)) for row in rows)
    wanted = ("states", "maps") if maps else ("states",)
    recorded, loads = jax.device_get(_run(model, wanted, params, tokens, *source))
    stacks = [name for name in ("encoder", "decoder") if name in recorded["states"]]
    attention = {}
    for stack in stacks if maps else ():
        layers = [
            recorded["maps"][stack][f"layer_{n}"] for n in range(len(recorded["maps"][stack]))
        ]
        for part in layers[0]:
            found = [layer[part]["weights"][0] for layer in layers]
            attention["cross" if part == "cross" else stack] = np.concatenate(found)
    return Inside(
        dict(zip(stacks, rows, strict=True)),
        attention,
        {
            stack: np.concatenate(recorded["states"][stack]["x"], dtype="float32")
            for stack in stacks
        },
        np.concatenate(loads) if loads else None,
    )


@jax.jit(static_argnums=(0, 1))
def _run(model: Transformer, wanted: tuple[str, ...], params: Params, *inputs: Tokens) -> Any:
    output: Any
    output, recorded = model.apply({"params": params}, *inputs, mutable=wanted)
    return recorded, [routing.load for routing in output.routing]


def induction_scores(maps: np.ndarray, period: int) -> np.ndarray:
    """[layers, heads], for a text that ends in `period` tokens twice over.

    The mean attention of the second copy's tokens to those that followed them in the first.
    """
    queries = np.arange(maps.shape[-1] - period, maps.shape[-1])
    return maps[..., queries, queries - period + 1].mean(-1)
