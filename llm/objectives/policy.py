"""Clipped policy gradients on the model's own replies. `llm.rl` makes their batches."""

import abc
import dataclasses
from typing import Annotated, Literal, Self

import jax
import jax.numpy as jnp
import pydantic
from jax import Array

from llm.config import Count, Fraction
from llm.data.batches import Rows
from llm.data.config import OneOrMany
from llm.data.dialogues import Dialogues
from llm.data.selection import Selection
from llm.data.tokenizer import Tokenizer
from llm.data.trees import prompt_rows
from llm.model.config import ModelConfig
from llm.model.transformer import Output, Transformer
from llm.model.weights import Layout, Params, Weight
from llm.objectives.base import OnDialogues, Sums, with_routing
from llm.objectives.rewards import Number, Python, Reward
from llm.ops.cross_entropy import Readout, log_probabilities
from llm.tokens import BRANCHES, Batch, RowShape

type Figures = dict[str, Array]


class Policy(OnDialogues):
    reads = "prompts"
    has_reference = True
    learning_rates = 1e-6, 2e-5
    takes_dropout = False
    ragged = True

    rewards: Annotated[tuple[Reward, ...], OneOrMany, pydantic.Field(min_length=1)]
    group_size: int = pydantic.Field(default=1, ge=1, lt=BRANCHES)
    """Replies to each prompt. `train.batch_size` counts replies."""
    max_new_tokens: Count = 256
    temperature: float = pydantic.Field(default=1.0, ge=1e-3, le=1e3)
    truncation_penalty: pydantic.NonNegativeFloat = 0.0
    """Taken from the reward of a reply that the limit cut off."""
    epochs: Count = 1
    """Updates on each step's replies."""
    clip: pydantic.PositiveFloat = 0.2
    kl_coefficient: pydantic.NonNegativeFloat = 0.0
    kl_limit: pydantic.PositiveFloat | None = None
    """Stops the run when a step's `kl`, in nats a reply, is above it."""
    sample_every: Count = 10
    """Steps between those whose replies are written to the run folder."""
    _unknown_ids: tuple[int, ...] = ()

    @pydantic.model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if len({reward.label for reward in self.rewards}) < len(self.rewards):
            raise ValueError("two rewards are of one type; give each a name")
        if not any(reward.weight for reward in self.rewards):
            raise ValueError("every reward has weight 0, so nothing would be learned")
        return self

    def knowing(self, tokenizer: Tokenizer, model: ModelConfig) -> Self:
        """Ids that the tokenizer lacks are never sampled, so they get no probability here."""
        copy = self.model_copy()
        copy._unknown_ids = tuple(sorted(set(range(model.vocab_size)) - set(tokenizer.ids)))
        return copy

    def columns(self, length: int) -> Dialogues:
        fields = ((getattr(each, "field", None), isinstance(each, Number)) for each in self.rewards)
        answers = tuple((name, numeric) for name, numeric in fields if name)
        whole = any(isinstance(each, Python) for each in self.rewards)
        columns = super().columns(length - self.max_new_tokens)
        return columns._replace(answers=answers, whole_records=whole)

    def rows(
        self, examples: Selection, length: int, tokenizer: Tokenizer, model: ModelConfig
    ) -> Rows:
        return prompt_rows(examples)

    @property
    def inputs(self) -> tuple[str, ...]:
        """What the loss reads of each token. With one update, the old policy is the present one."""
        return "advantage", "reference", *["old"] * (self.epochs > 1)

    def row_shape(self, length: int) -> RowShape:
        return RowShape(length, length, extras=tuple((name, "float32") for name in self.inputs))

    def measure(self, model: Transformer, params: Params, batch: Batch) -> Figures:
        return self._read(model, params, batch)[0]

    def __call__(self, model: Transformer, params: Params, batch: Batch) -> Sums:
        found, output = self._read(model, params, batch)
        own, given = found["log_probability"], batch.extras
        ratio = jnp.exp(own - given.get("old", jax.lax.stop_gradient(own)))
        clipped = ratio.clip(1 - self.clip, 1 + self.clip)
        plain, bounded = (-given["advantage"] * each for each in (ratio, clipped))
        figures = {
            "loss": jnp.where(bounded > plain, bounded, plain),
            "clip_fraction": bounded > plain,
            "kl": own - given["reference"],
            "entropy": found["entropy"],
        }
        name, coefficient, term = self._second_term(found, given, ratio)
        metrics = {k: (x * batch.weights).sum() for k, x in (figures | {name: term}).items()}
        total = metrics["loss"] + (coefficient * metrics[name] if coefficient else 0)
        return with_routing(model.config, output, total, batch.weights.sum(-1), metrics)

    @abc.abstractmethod
    def _second_term(
        self, found: Figures, given: Figures, ratio: Array
    ) -> tuple[str, float, Array]:
        """Its name, its coefficient and each token's value."""

    def _read(self, model: Transformer, params: Params, batch: Batch) -> tuple[Figures, Output]:
        output = model.run(params, batch.tokens, branching=model.config.can_share_prompts)
        readout = dataclasses.replace(model.readout(params), temperature=self.temperature)
        if self._unknown_ids:
            ban = jnp.zeros(model.config.vocab_size).at[jnp.array(self._unknown_ids)].set(-1e9)
            readout = dataclasses.replace(readout, ban=ban)
        own, entropy = log_probabilities(output.hidden, readout, batch.targets, batch.weights > 0)
        return {"log_probability": own, "entropy": entropy}, output


class Grpo(Policy):
    """A reply's advantage is how its reward compares with those of its group."""

    type: Literal["grpo"] = "grpo"
    rewards: Annotated[tuple[Reward, ...], OneOrMany, pydantic.Field(min_length=1)] = (Number(),)
    group_size: int = pydantic.Field(default=8, ge=2, lt=BRANCHES)

    def _second_term(
        self, found: Figures, given: Figures, ratio: Array
    ) -> tuple[str, float, Array]:
        """Schulman's estimate of the KL. With the ratio, its gradient is unbiased too."""
        gap = (given["reference"] - found["log_probability"]).clip(max=20)
        return "kl_loss", self.kl_coefficient, ratio * (jnp.expm1(gap) - gap)


class Ppo(Policy):
    """Advantages come from a value head, and the KL is taken from each token's reward."""

    type: Literal["ppo"] = "ppo"
    epochs: Count = 2
    kl_coefficient: pydantic.NonNegativeFloat = 0.05
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    value_coefficient: pydantic.NonNegativeFloat = 0.1
    value_clip: pydantic.PositiveFloat = 0.2

    @property
    def inputs(self) -> tuple[str, ...]:
        return "advantage", "reference", "old", "old_value", "return"

    def own_layout(self, model: ModelConfig) -> Layout:
        table = Weight("table", "RD", (1, model.width), std=0.0)
        return {"value_head": {"table": table, "bias": Weight("vector", "R", (1,))}}

    def _read(self, model: Transformer, params: Params, batch: Batch) -> tuple[Figures, Output]:
        found, output = super()._read(model, params, batch)
        return found | {"value": Readout(**params["value_head"])(output.states)[..., 0]}, output

    def _second_term(
        self, found: Figures, given: Figures, ratio: Array
    ) -> tuple[str, float, Array]:
        value, old = found["value"], given["old_value"]
        near = value.clip(old - self.value_clip, old + self.value_clip)
        errors = ((each - given["return"]) ** 2 for each in (value, near))
        return "value_loss", self.value_coefficient, jnp.maximum(*errors) / 2
