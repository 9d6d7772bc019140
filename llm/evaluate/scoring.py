"""Each token's loss in some windows."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from llm import hardware, messages
from llm.cluster import hosts
from llm.errors import UserError
from llm.evaluate.windows import Window, batch_of, pack
from llm.inference.model import Model
from llm.inference.reading import rows_at_once
from llm.model.config import ModelConfig
from llm.model.transformer import Program
from llm.ops.cross_entropy import token_nats
from llm.sharding import ACTIVATION_RULES, gathered, place, replicated, shards
from llm.tokens import Batch, bucket


class Scores(NamedTuple):
    nats: list[np.ndarray]
    """For each window, of the tokens after its context."""
    likeliest: list[bool]
    """Whether greedy decoding would have given those tokens."""
    seconds: float
    """Without compilation."""


def check(config: ModelConfig, windows: Sequence[Window]) -> None:
    if config.type != "decoder":
        raise UserError(f"scoring text needs a decoder, and this is an {config.type}")
    if config.head == "score":
        raise UserError("a reward model predicts no tokens")
    config.check_length(max(len(window.inputs) for window in windows))
    if (top := max(window.ids.max() for window in windows)) >= config.vocab_size:
        raise UserError(f"token id {top} is outside the model's vocabulary of {config.vocab_size}")


def score(model: Model, windows: Sequence[Window]) -> Scores:
    check(model.config, windows)
    longest = max(len(window.inputs) for window in windows)
    rows = pack(windows, bucket(longest, 16))
    nats, likeliest = [], []
    with jax.set_mesh(model.mesh), messages.progress("scoring", len(rows)) as advance:
        ring = 2 * shards(ACTIVATION_RULES["T"])
        length = -(-bucket(longest, 16) // ring) * ring
        count = rows_at_once(len(rows), length)
        with hosts.watched("compiling", hosts.SLOW):
            step = _nats.lower(model.program, replicated(batch_of([], count, length))).compile()
        started = time.perf_counter()
        for start in range(0, len(rows), count):
            batch = batch_of(group := rows[start : start + count], count, length)
            with hosts.watched("scoring", hosts.SLOW):
                found = np.asarray(step(model.program, replicated(batch)))[batch.weights > 0]
            sizes = [len(window.ids) - window.context for row in group for window in row]
            for part in np.split(found, np.cumsum(sizes)[:-1]):
                nats.append(part[:, 0].astype(float))
                likeliest.append(not part[:, 1].any())
            advance(len(group))
    return Scores(nats, likeliest, time.perf_counter() - started)


@hardware.jit()
def _nats(program: Program, batch: Batch) -> jax.Array:
    model, params = program.model, program.params
    tokens, targets = jax.tree.map(lambda x: place(x, "BT"), (batch.tokens, batch.targets))
    return gathered(token_nats(model.run(params, tokens).hidden, model.readout(params), targets))
