"""One weighted cross-entropy. The objectives differ only in the rows that they make."""

from typing import Annotated, Literal

import pydantic

from llm.config import Count
from llm.data import corruption, pairs, trees
from llm.data.batches import Rows, packed_rows
from llm.data.readers import Columns
from llm.data.selection import Selection
from llm.data.store import TokenStore
from llm.data.tokenizer import Tokenizer
from llm.model.config import ModelConfig
from llm.model.transformer import Transformer
from llm.model.weights import Params
from llm.objectives.base import BaseObjective, OnDialogues, Sums, with_routing
from llm.ops.cross_entropy import cross_entropy
from llm.tokens import Batch, RowShape

_Rate = Annotated[float, pydantic.Field(gt=0, lt=1)]


class _Supervised(BaseObjective):
    z_loss: pydantic.NonNegativeFloat = 0.0

    def __call__(self, model: Transformer, params: Params, batch: Batch) -> Sums:
        output = model.run(params, batch.tokens, source=batch.source, picks=batch.picks)
        losses = cross_entropy(
            output.hidden,
            model.readout(params),
            batch.targets,
            batch.weights,
            z_loss=self.z_loss,
            sparse=isinstance(self, OnDialogues),
        )
        metrics = {"loss": losses.nats, "accuracy": losses.correct}
        if self.z_loss:
            metrics["z_loss"] = self.z_loss * losses.squared_log_z
        return with_routing(model.config, output, losses.total, batch.weights.sum(-1), metrics)


class LanguageModel(_Supervised):
    type: Literal["language_model"] = "language_model"
    model_type = "decoder"

    def rows(
        self, store: TokenStore, length: int, tokenizer: Tokenizer, model: ModelConfig
    ) -> Rows:
        return packed_rows(store, length)


class Sft(OnDialogues, _Supervised):
    type: Literal["sft"] = "sft"
    reads = "replies"
    learning_rates = 2e-5, 2e-4

    def rows(
        self, examples: Selection, length: int, tokenizer: Tokenizer, model: ModelConfig
    ) -> Rows:
        return trees.conversation_rows(examples, length)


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

    def columns(self, length: int) -> Columns:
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

    def columns(self, length: int) -> Columns:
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
