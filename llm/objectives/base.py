"""What the training loop asks of an objective."""

import abc
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import pydantic
from jax import Array

from llm.config import Config
from llm.data.batches import Rows
from llm.data.dialogues import Dialogues
from llm.data.readers import Fields
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.model.config import ModelConfig
from llm.model.transformer import Output, Transformer
from llm.model.weights import Layout, Params
from llm.tokens import Batch, RowShape

USUAL = {
    "decoder": ("language_model", "sft"),
    "encoder": ("masked_lm", "classification"),
    "encoder_decoder": ("span_corruption", "seq2seq"),
}


class Sums(NamedTuple):
    """An objective's result on some rows. Results of different rows simply add."""

    total: Array
    """What is minimised, auxiliary terms included."""
    weight: Array
    """What everything else is divided by in the end."""
    metrics: dict[str, Array]


class BaseObjective(Config):
    model_type: ClassVar[str]
    special_tokens: ClassVar[tuple[str, ...]] = ()
    """What a tokenizer that is trained for this objective must hold."""
    validated: ClassVar[tuple[str, ...]] = ("loss", "accuracy")
    learning_rates: ClassVar[tuple[float, float]] = 5e-5, 2e-4
    """The defaults for fine-tuning all weights, and adapters."""
    takes_dropout: ClassVar[bool] = True
    ragged: ClassVar[bool] = False
    """Whether a device's last rows are often all padding."""
    has_reference: ClassVar[bool] = False
    """Whether the model is compared with its first self, by what `measure` gives for both."""

    def measure(self, model: Transformer, params: Params, batch: Batch) -> Any:
        raise NotImplementedError

    def columns(self, length: int) -> Fields:
        return None

    def adapt(self, model: ModelConfig) -> ModelConfig:
        """The model with the head that this objective trains."""
        if model.type != self.model_type:
            raise UserError(
                f"objective {dict(self)['type']} trains a model of type {self.model_type}; "
                f"for this {model.type}, use {' or '.join(USUAL[model.type])}"
            )
        if model.head == "score":
            raise UserError("this is a reward model; only objective reward_model trains it")
        if model.head in ("classes", "none"):
            return model.replace(head="transformed_tokens", labels=())
        return model

    def knowing(self, tokenizer: Tokenizer, model: ModelConfig) -> Self:
        """The objective as it trains this model."""
        return self

    def own_layout(self, model: ModelConfig) -> Layout:
        """Parameters that only training needs."""
        return {}

    @abc.abstractmethod
    def rows(self, data: Any, length: int, tokenizer: Tokenizer, model: ModelConfig, /) -> Rows: ...

    def row_shape(self, length: int) -> RowShape:
        """Of those rows, as far as it is known without the data."""
        return RowShape(length, length)

    def longest(self, length: int) -> int:
        """The most tokens in one sequence."""
        shape = self.row_shape(length)
        return max(shape.length, shape.source)

    @abc.abstractmethod
    def __call__(self, model: Transformer, params: Params, batch: Batch) -> Sums: ...


class OnDialogues(BaseObjective):
    reads: ClassVar[Any]
    model_type = "decoder"

    chat: Literal["auto"] | bool = "auto"
    """Whether texts go into a chat template. By default if the model has one, or the data holds
    conversations."""
    chat_template: str | None = pydantic.Field(default=None, min_length=1)
    """A Jinja file, or a model whose template replaces this one's."""
    system: str | None = None
    """For the rows that have no system message."""
    valid_fraction: float = pydantic.Field(default=0.0, ge=0, lt=1)
    """Of the prompts, held out for validation. They are the same ones for every objective."""

    def columns(self, length: int) -> Dialogues:
        return Dialogues(self.reads, length, self.chat is False, self.system)

    def longest(self, length: int) -> int:
        return length


def with_routing(
    model: ModelConfig, output: Output, total: Array, rows: Array, metrics: dict[str, Array]
) -> Sums:
    """Adds the experts' terms. `rows` holds each row's weight."""
    if (experts := model.experts) and output.routing:
        routing = jax.tree.map(lambda *layers: jnp.stack(layers), *output.routing)  # [layers, B]
        balance, squared = ((x.mean(0) * rows).sum() for x in routing[:2])
        total += experts.balance_loss * balance + experts.z_loss * squared
        metrics["balance_loss"], metrics["router_z_loss"] = balance, squared
        metrics["expert_load"] = (routing.load * rows[:, None]).sum(1)
    return Sums(total, rows.sum(), metrics)
