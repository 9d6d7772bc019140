"""Weighted cross-entropy on the targets that the data provides."""

from typing import Literal, NamedTuple

import pydantic
from jax import Array

from llm import hardware
from llm.config import Config
from llm.model.transformer import Transformer
from llm.model.weights import Params
from llm.ops.cross_entropy import cross_entropy
from llm.tokens import Batch


class Sums(NamedTuple):
    """An objective's result on some rows. Results of different rows simply add."""

    total: Array
    """What is minimised, auxiliary terms included."""
    weight: Array
    """What everything else is divided by in the end."""
    metrics: dict[str, Array]


class LanguageModel(Config):
    type: Literal["language_model"] = "language_model"
    z_loss: pydantic.NonNegativeFloat = 0.0

    def __call__(self, model: Transformer, params: Params, batch: Batch) -> Sums:
        losses = cross_entropy(
            model.hidden(params, batch.tokens),
            model.output_table(params),
            batch.targets,
            batch.weights,
            z_loss=self.z_loss,
            # Each chunk reads and writes the table's gradient, which its products must outweigh.
            chunk=512 if hardware.on_cpu() else 4096,
        )
        metrics = {"loss": losses.nats}
        if self.z_loss:
            metrics["z_loss"] = self.z_loss * losses.squared_log_z
        return Sums(losses.total, batch.weights.sum(), metrics)
