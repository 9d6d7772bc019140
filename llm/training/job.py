"""Turns a run file into everything that training needs. The run folder is not touched yet."""

import dataclasses
import functools
import logging
from typing import Any

import grain

from llm import hardware
from llm.checkpoint.folder import Checkpoint
from llm.checkpoint.sources import open_source, open_unquantized
from llm.checkpoint.tensors import Source
from llm.cluster import hosts
from llm.data.batches import Rows, training_batches, validation_batches
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.evaluate.suite import Trial
from llm.files import location
from llm.inference.loading import read_params
from llm.model.config import ModelConfig
from llm.model.transformer import new_parts
from llm.model.weights import initialise
from llm.tokens import Batch
from llm.training import resume
from llm.training.config import RunConfig
from llm.training.corpus import Corpus, open_corpus
from llm.training.execution import Plan, adapter_for, plan
from llm.training.feeding import Share
from llm.training.step import State

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    config: RunConfig
    plan: Plan
    corpus: Corpus
    share: Share
    mixture: list[tuple[Rows, float]]
    held_out: Rows | None
    trials: list[Trial]
    record: dict[str, Any]
    origin: Source | None
    """Where the weights come from."""
    resumed: Checkpoint | None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.tokenizer

    @property
    def model(self) -> ModelConfig:
        return self.plan.trainer.model.config

    @property
    def steps_done(self) -> int:
        return self.resumed.manifest.step if self.resumed else 0

    @functools.cached_property
    def batches(self) -> grain.MapDataset[Batch]:
        (rows, size), noisy = (
            self.share,
            self.model.dropout > 0 and self.config.objective.takes_dropout,
        )
        return training_batches(self.mixture, size, self.config.seed, noisy, rows)

    @functools.cached_property
    def validation(self) -> grain.MapDataset[Batch] | None:
        (rows, size), limit = self.share, self.config.validation.batches
        return self.held_out and validation_batches(self.held_out, size, limit, rows)

    def initial_state(self) -> State:
        """Call under the plan's mesh."""
        trainer = self.plan.trainer
        if not self.resumed:
            params, _, frozen = self._weights(self.origin)
            return trainer.start(params, frozen)
        like = trainer.abstract_state()._asdict().items()
        return State(**{name: tree and self.resumed.restore(name, tree) for name, tree in like})

    def first_weights(self, folder: str) -> State:
        """Those before step 1, from `folder`: `init_from` may name a run that has gone on."""
        if not self.config.init_from:
            return self._weights(None)
        there = hosts.gather(location(folder).exists())
        return self._weights(open_source(folder if all(there) else self.config.init_from))

    def _weights(self, origin: Source | None) -> State:
        trainer, seed = self.plan.trainer, self.config.seed
        if origin is None:
            return State(initialise(trainer.layout, seed), ())
        if heads := new_parts(origin.model, self.model):
            log.info("newly initialised: %s", ", ".join(heads))
        if adapter := trainer.adapter:
            frozen = read_params(origin, trainer.frozen_layout, adapter.dtype, self.plan.mesh)
            return State(initialise(trainer.layout, seed), (), frozen)
        fresh = [*heads, *trainer.objective.own_layout(self.model)]
        like = trainer.abstract_state().params
        params = origin.params({name: x for name, x in like.items() if name not in fresh})
        return State(params | initialise({name: trainer.layout[name] for name in fresh}, seed), ())


def prepare(config: RunConfig, resumed: Checkpoint | None = None) -> Job:
    hardware.start()
    config = resume.as_started(config, resumed) if resumed else config
    origin = origin_of(config, resumed)
    objective, length = config.objective, config.train.seq_len
    model = origin.model if origin else config.model

    def planned(model: ModelConfig, tokenizer: Tokenizer | None = None) -> Plan:
        adapter = adapter_for(config, origin.model, model, origin.quantization) if origin else None
        return plan(config, model, resumed.manifest.adapter if resumed else adapter, tokenizer)

    planned(fitted(config, model, 1))  # so that a bad shape is found before tokenizing
    corpus = open_corpus(config, origin, bool(resumed))
    record = resume.record(config, [(data.digest, weight) for data, weight in corpus.train])
    if resumed:
        resume.check_data(record, resumed)
    model = fitted(config, model, corpus.tokenizer.vocab_size)

    def rows(data: Any) -> Rows:
        return objective.rows(data, length, corpus.tokenizer, model)

    mixture = [(rows(data), weight) for data, weight in corpus.train]
    chosen, trials = planned(model, corpus.tokenizer), []
    if config.evaluate:
        held_out = [] if objective.columns(length) else config.data.files(config.data.valid)
        trials = config.evaluate.trials(corpus.tokenizer, model, held_out)
    return Job(
        config=config,
        plan=chosen,
        corpus=corpus,
        share=Share.of(chosen.mesh, config.train.batch_size),
        mixture=mixture,
        held_out=rows(corpus.valid) if corpus.valid else None,
        trials=trials,
        record=record,
        origin=origin,
        resumed=resumed,
    )


def prepare_data(config: RunConfig) -> Corpus:
    """Only the part of `prepare` that needs no accelerator."""
    resumed = latest(config)
    return open_corpus(config, origin_of(config, resumed), bool(resumed))


def latest(config: RunConfig) -> Checkpoint | None:
    hosts.join()
    return next(iter(resume.starting_points(location(config.run_dir), None)), None)


def fitted(config: RunConfig, model: ModelConfig, vocab_size: int) -> ModelConfig:
    """The model as this run trains it."""
    model = config.objective.adapt(config.rope.apply(model) if config.rope else model)
    if "dropout" in config.model.model_fields_set:
        model = model.replace(dropout=config.model.dropout)
    if 0 < model.vocab_size < vocab_size:
        raise UserError(
            f"model.vocab_size ({model.vocab_size}) is smaller than the tokenizer's "
            f"({vocab_size}); leave it out"
        )
    length = config.objective.longest(config.train.seq_len)
    if model.max_length:
        model.check_length(length)
    size = model.vocab_size or max(vocab_size, model.start_id + 1)
    return model.replace(vocab_size=size, max_length=max(model.max_length, length))


def origin_of(config: RunConfig, resumed: Checkpoint | None) -> Source | None:
    if resumed:
        resume.check_config(config, resumed)
    if resumed or not config.init_from:
        return resumed
    return (open_source if config.lora else open_unquantized)(config.init_from)
