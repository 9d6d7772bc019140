"""Objectives that raise a chosen reply above a rejected one."""

import abc
from typing import Literal

import jax
import jax.numpy as jnp
import pydantic
from jax import Array

from llm.data.batches import Rows
from llm.data.selection import Selection
from llm.data.tokenizer import Tokenizer
from llm.data.trees import Form, preference_rows
from llm.model.config import ModelConfig
from llm.model.transformer import Output, Transformer
from llm.model.weights import Params
from llm.objectives.base import OnDialogues, Sums, with_routing
from llm.ops.cross_entropy import log_probabilities
from llm.sharding import on_each_shard, place
from llm.tokens import Batch, RowShape

_TIE = 1e-4
"""A smaller margin is half right. Its sign is float32's rounding, as in DPO's first step."""


class _Preference(OnDialogues):
    """Bradley and Terry's model: the chosen reply wins with the sigmoid of the rewards' margin."""

    validated = "loss", "accuracy", "margin"
    takes_dropout = False

    label_smoothing: float = pydantic.Field(default=0.0, ge=0, lt=0.5)
    """The share of pairs that are taken to be the wrong way round."""

    def rows(
        self, examples: Selection, length: int, tokenizer: Tokenizer, model: ModelConfig
    ) -> Rows:
        form = Form(2 * length, model.can_share_prompts, read_last=model.head == "score")
        return preference_rows(examples, form)

    def row_shape(self, length: int) -> RowShape:
        """Any pair fits into one row."""
        return RowShape(2 * length, 2 * length, extras=(("reply", "int32"),))

    @abc.abstractmethod
    def _rewards(self, model: Transformer, params: Params, batch: Batch) -> tuple[Array, Output]:
        """[B, T], at each reply's number."""

    def __call__(self, model: Transformer, params: Params, batch: Batch) -> Sums:
        rewards, output = self._rewards(model, params, batch)
        chosen, rejected = rewards[:, ::2], rewards[:, 1::2]
        real, margin = _by_reply(batch.weights, batch)[:, ::2] > 0, chosen - rejected
        loss = jax.nn.softplus(-margin) + self.label_smoothing * margin
        figures = {
            "loss": loss,
            "accuracy": jnp.where(abs(margin) < _TIE, 0.5, margin > 0),
            "margin": margin,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        metrics = {name: (x * real).sum() for name, x in figures.items()}
        total = metrics["loss"] + (self._penalty(chosen, rejected) * real).sum()
        return with_routing(model.config, output, total, real.sum(-1, float), metrics)

    def _penalty(self, chosen: Array, rejected: Array) -> Array | float:
        return 0.0


class Dpo(_Preference):
    type: Literal["dpo"] = "dpo"
    reads = "pairs"
    has_reference = True
    learning_rates = 1e-6, 2e-5

    beta: pydantic.PositiveFloat = 0.1

    def row_shape(self, length: int) -> RowShape:
        shape = super().row_shape(length)
        return shape._replace(extras=(*shape.extras, ("reference", "float32")))

    def measure(self, model: Transformer, params: Params, batch: Batch) -> Array:
        """The log-probability of each reply. The reference's go into `extras["reference"]`."""
        return self._likelihoods(model, params, batch)[0]

    def _rewards(self, model: Transformer, params: Params, batch: Batch) -> tuple[Array, Output]:
        own, output = self._likelihoods(model, params, batch)
        return self.beta * (own - place(batch.extras["reference"], "B")), output

    def _likelihoods(
        self, model: Transformer, params: Params, batch: Batch
    ) -> tuple[Array, Output]:
        output = model.run(params, batch.tokens, branching=model.config.can_share_prompts)
        readout = model.readout(params)
        each, _ = log_probabilities(output.hidden, readout, batch.targets, batch.weights > 0)
        return _by_reply(each, batch), output


class RewardModel(_Preference):
    type: Literal["reward_model"] = "reward_model"
    reads = "scored_pairs"
    learning_rates = 2e-5, 2e-4

    centring: pydantic.NonNegativeFloat = 0.01
    """Weighs the square of a pair's summed rewards, which the margin leaves free to drift."""

    def adapt(self, model: ModelConfig) -> ModelConfig:
        model = model if model.head == "score" else super().adapt(model)
        return model.replace(head="score", tie_embeddings=True, logit_cap=None)

    def _rewards(self, model: Transformer, params: Params, batch: Batch) -> tuple[Array, Output]:
        output = model.run(params, batch.tokens, branching=model.config.can_share_prompts)
        scores = model.readout(params)(output.hidden)[..., 0]
        return _by_reply(scores * batch.weights, batch), output

    def _penalty(self, chosen: Array, rejected: Array) -> Array:
        return self.centring * (chosen + rejected) ** 2


def _by_reply(values: Array, batch: Batch) -> Array:
    """The sums of each reply's values, at its number. The others must be 0."""

    def add(values: Array, numbers: Array) -> Array:
        return jnp.zeros_like(values).at[jnp.arange(len(values))[:, None], numbers].add(values)

    return on_each_shard(add, ["B", "B"], "B")(values, batch.extras["reply"])
