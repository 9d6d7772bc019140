"""One weighted cross-entropy. The objectives differ only in the rows that they make."""

from typing import Annotated, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import pydantic
from jax import Array

from llm.config import Config, Count, default_type
from llm.data import corruption, pairs
from llm.data.batches import Rows, packed_rows
from llm.data.readers import Columns
from llm.data.store import TokenStore
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.model.config import ModelConfig
from llm.model.transformer import Transformer
from llm.model.weights import Params
from llm.ops.cross_entropy import cross_entropy
from llm.tokens import Batch, RowShape

_Rate = Annotated[float, pydantic.Field(gt=0, lt=1)]


class Sums(NamedTuple):
    """An objective's result on some rows. Results of different rows simply add."""

    total: Array
    """What is minimised, auxiliary terms included."""
    weight: Array
    """What everything else is divided by in the end."""
    metrics: dict[str, Array]


class _Supervised(Config):
    model_type: ClassVar[str]
    special_tokens: ClassVar[tuple[str, ...]] = ()
    """What a tokenizer that is trained for this objective must hold."""
    z_loss: pydantic.NonNegativeFloat = 0.0

    @property
    def columns(self) -> Columns | None:
        """What is read from each record; None for running text."""
        return None

    def adapt(self, model: ModelConfig) -> ModelConfig:
        """The model with the head that this objective trains."""
        if model.type != self.model_type:
            raise UserError(
                f"objective {dict(self)['type']} trains a model of type {self.model_type}; "
                f"for this {model.type}, use {' or '.join(_objectives_for(model))}"
            )
        if model.head in ("classes", "none"):
            return model.replace(head="transformed_tokens", labels=())
        return model

    def rows(
        self, store: TokenStore, length: int, tokenizer: Tokenizer, model: ModelConfig
    ) -> Rows:
        return packed_rows(store, length)

    def row_shape(self, length: int) -> RowShape:
        """Of those rows, as far as it is known without the data."""
        return RowShape(length, length)

    def __call__(self, model: Transformer, params: Params, batch: Batch) -> Sums:
        output = model.run(params, batch.tokens, source=batch.source, picks=batch.picks)
        losses = cross_entropy(
            output.hidden,
            model.readout(params),
            batch.targets,
            batch.weights,
            z_loss=self.z_loss,
        )
        total, metrics = losses.total, {"loss": losses.nats, "accuracy": losses.correct}
        if self.z_loss:
            metrics["z_loss"] = self.z_loss * losses.squared_log_z
        if (experts := model.config.experts) and output.routing:
            # [layers, B, ...]. Each row counts as much as its targets do.
            routing = jax.tree.map(lambda *layers: jnp.stack(layers), *output.routing)
            rows = batch.weights.sum(-1)
            balance, squared = ((x.mean(0) * rows).sum() for x in routing[:2])
            total += experts.balance_loss * balance + experts.z_loss * squared
            metrics["balance_loss"], metrics["router_z_loss"] = balance, squared
            metrics["expert_load"] = (routing.load * rows[:, None]).sum(1)
        return Sums(total, batch.weights.sum(), metrics)


class LanguageModel(_Supervised):
    type: Literal["language_model"] = "language_model"
    model_type = "decoder"


class MaskedLanguageModel(_Supervised):
    type: Literal["masked_lm"] = "masked_lm"
    model_type = "encoder"
    special_tokens = ("<mask>",)
    mask_rate: _Rate = 0.15

    def rows(
        self, store: TokenStore, length: int, tokenizer: Tokenizer, model: ModelConfig
    ) -> Rows:
        return corruption.masked_rows(store, length, tokenizer, self.mask_rate)

    def row_shape(self, length: int) -> RowShape:
        return RowShape(length, corruption.masked_slots(length, self.mask_rate))


class SpanCorruption(_Supervised):
    type: Literal["span_corruption"] = "span_corruption"
    model_type = "encoder_decoder"
    special_tokens = corruption.SENTINELS
    mask_rate: _Rate = 0.15
    mean_span: float = pydantic.Field(default=3.0, ge=1)

    def rows(
        self, store: TokenStore, length: int, tokenizer: Tokenizer, model: ModelConfig
    ) -> Rows:
        return corruption.span_rows(store, length, tokenizer, self._spans, model.start_id)

    def row_shape(self, length: int) -> RowShape:
        room = self._spans.room(length, documents=1)
        return RowShape(room, room, length)

    @property
    def _spans(self) -> corruption.Spans:
        return corruption.Spans(self.mask_rate, self.mean_span)


class SequenceToSequence(_Supervised):
    type: Literal["seq2seq"] = "seq2seq"
    model_type = "encoder_decoder"
    source_field: str = "source"
    target_field: str = "target"
    target_len: Count | None = None
    """By default `train.seq_len`, which is the sources' length."""

    @property
    def columns(self) -> Columns:
        return Columns((self.source_field, self.target_field))

    def rows(
        self, store: TokenStore, length: int, tokenizer: Tokenizer, model: ModelConfig
    ) -> Rows:
        lengths = length, self.row_shape(length).targets
        return pairs.pair_rows(store, lengths, tokenizer, model.start_id)

    def row_shape(self, length: int) -> RowShape:
        return RowShape(self.target_len or length, self.target_len or length, length)


class Classification(_Supervised):
    type: Literal["classification"] = "classification"
    model_type = "encoder"
    labels: tuple[str, ...] = pydantic.Field(min_length=2, max_length=65536)
    text_field: str = "text"
    label_field: str = "label"

    @property
    def columns(self) -> Columns:
        return Columns((self.text_field, self.label_field), self.labels)

    def adapt(self, model: ModelConfig) -> ModelConfig:
        changes = {"head": "classes", "labels": self.labels, "tie_embeddings": True}
        return super().adapt(model).replace(pooler=True, **changes)

    def rows(
        self, store: TokenStore, length: int, tokenizer: Tokenizer, model: ModelConfig
    ) -> Rows:
        return pairs.labelled_rows(store, length)

    def row_shape(self, length: int) -> RowShape:
        return RowShape(length, pairs.label_slots(length))


_KINDS = (LanguageModel, MaskedLanguageModel, SpanCorruption, SequenceToSequence, Classification)
Objective = Annotated[
    LanguageModel | MaskedLanguageModel | SpanCorruption | SequenceToSequence | Classification,
    pydantic.Field(discriminator="type"),
    default_type("language_model"),
]


def default_objective(model: ModelConfig) -> str:
    return _objectives_for(model)[0]


def _objectives_for(model: ModelConfig) -> list[str]:
    return [kind.model_fields["type"].default for kind in _KINDS if kind.model_type == model.type]
