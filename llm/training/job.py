"""Turns a run file into everything that training needs. The run folder is not touched yet."""

import dataclasses
import functools
import logging
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import grain

from llm import hardware
from llm.checkpoint.folder import Checkpoint
from llm.checkpoint.sources import open_unquantized
from llm.checkpoint.tensors import Source
from llm.cluster import hosts
from llm.data.batches import training_batches, validation_batches
from llm.data.readers import File
from llm.data.store import TokenStore, open_store
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.evaluate.suite import Trial
from llm.files import cache_folder, location
from llm.model.config import ModelConfig
from llm.model.transformer import layout_of
from llm.model.weights import initialise
from llm.tokens import Batch
from llm.training import resume, run_folder
from llm.training.config import RunConfig
from llm.training.execution import Plan, plan
from llm.training.feeding import Share
from llm.training.step import State

log = logging.getLogger(__name__)


class Corpus(NamedTuple):
    tokenizer: Tokenizer
    train: list[tuple[TokenStore, float]]
    valid: TokenStore | None


@dataclasses.dataclass(frozen=True)
class Job:
    config: RunConfig
    plan: Plan
    tokenizer: Tokenizer
    share: Share
    batches: grain.MapDataset[Batch]
    validation: grain.MapDataset[Batch] | None
    trials: list[Trial]
    tokens: int
    """In the training data."""
    record: dict[str, Any]
    origin: Source | None
    """Where the weights come from."""
    resumed: Checkpoint | None

    @property
    def steps_done(self) -> int:
        return self.resumed.manifest.step if self.resumed else 0

    def initial_state(self) -> State:
        """Call under the plan's mesh."""
        trainer, seed = self.plan.trainer, self.config.seed
        if self.origin is None:
            return trainer.start(initialise(trainer.layout, seed))
        like = trainer.abstract_state()
        # An objective may bring a head of its own. Classes are kept only under the same labels.
        stored = layout_of(self.origin.model)
        relabelled = self.origin.model.labels != trainer.model.config.labels
        kept = [
            name
            for name in trainer.layout
            if name in stored and not (relabelled and "class" in name)
        ]
        params = self.origin.params({name: like.params[name] for name in kept})
        if new := {name: part for name, part in trainer.layout.items() if name not in kept}:
            log.info("newly initialised: %s", ", ".join(new))
            params |= initialise(new, seed)
        if self.resumed:
            return State(params, self.resumed.optimizer(like.optimizer))
        return trainer.start(params)


def prepare(config: RunConfig, resumed: Checkpoint | None = None) -> Job:
    hardware.start()
    origin = _origin(config, resumed)
    objective, size, length = config.objective, config.train.batch_size, config.train.seq_len
    model = origin.model if origin else config.model
    plan(config, fitted(config, model, 1))  # so that a bad shape is found before tokenizing
    corpus = _corpus(config, origin, resumed)
    record = resume.record(config, corpus.train)
    if resumed:
        resume.check_data(record, resumed)
    model = fitted(config, model, corpus.tokenizer.vocab_size)
    rows = functools.partial(objective.rows, length=length, tokenizer=corpus.tokenizer, model=model)
    mixture = [(rows(store), weight) for store, weight in corpus.train]
    chosen, limit = plan(config, model), config.validation.batches
    share = Share.of(chosen.mesh, size)
    trials = []
    if config.evaluate:
        held_out = [] if objective.columns else config.data.files(config.data.valid)
        trials = config.evaluate.trials(corpus.tokenizer, model, held_out)
    return Job(
        config=config,
        plan=chosen,
        tokenizer=corpus.tokenizer,
        share=share,
        batches=training_batches(mixture, size, config.seed, model.dropout > 0, share.rows),
        validation=corpus.valid and validation_batches(rows(corpus.valid), size, limit, share.rows),
        trials=trials,
        tokens=sum(store.tokens for store, _ in corpus.train),
        record=record,
        origin=origin,
        resumed=resumed,
    )


def prepare_data(config: RunConfig) -> Corpus:
    """Only the part of `prepare` that needs no accelerator."""
    hosts.join()
    resumed = next(iter(resume.starting_points(location(config.run_dir), None)), None)
    return _corpus(config, _origin(config, resumed), resumed)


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
    length = max(config.objective.row_shape(config.train.seq_len))
    if model.max_length:
        model.check_length(length)
    size = model.vocab_size or max(vocab_size, model.start_id + 1)
    return model.replace(vocab_size=size, max_length=max(model.max_length, length))


def _origin(config: RunConfig, resumed: Checkpoint | None) -> Source | None:
    if resumed:
        resume.check_config(config, resumed)
    return resumed or (open_unquantized(config.init_from) if config.init_from else None)


def _corpus(config: RunConfig, origin: Source | None, resumed: Checkpoint | None) -> Corpus:
    data, columns = config.data, config.objective.columns
    held_out = data.files(data.valid, columns)
    groups = [
        (_trainable(config, files, held_out), weight) for files, weight in data.mixture(columns)
    ]
    files = [file for group, _ in groups for file in group]
    names = repr([file.path.name for file in files + held_out])
    hosts.require_same(zlib.crc32(names.encode()), "data files; put them on shared storage")
    if origin is None:
        tokenizer = config.tokenizer.build(files, config.objective.special_tokens)
    else:
        tokenizer = origin.tokenizer()
    if resumed and not config.init_from:
        _check_tokenizer(config, resumed, tokenizer, files)
    store = functools.partial(open_store, tokenizer=tokenizer, root=_store_root(config))
    train = [(store(group), weight) for group, weight in groups]
    return Corpus(tokenizer, train, store(held_out) if held_out else None)


def _store_root(config: RunConfig) -> Path:
    """Hosts that each have a cache of their own keep their stores in the run folder."""
    if named := config.data.cache_dir:
        places = [location(named)]
    else:
        places = [cache_folder("stores"), location(config.run_dir) / run_folder.TOKENS]
    if shared := next(filter(hosts.all_see, places), None):
        return shared
    key = "data.cache_dir" if named else "run_dir"
    raise UserError(
        f"{key}: {named or config.run_dir} must be on a shared file system, or on gs://"
    )


def _trainable(config: RunConfig, files: list[File], held_out: list[File]) -> list[File]:
    """A folder or a glob may also take in the validation files, and the run's own outputs."""
    outputs = {location(config.run_dir).resolve() / name for name in run_folder.OUTPUTS}
    paths = {file: file.path.resolve() for file in files}
    files = [file for file, path in paths.items() if outputs.isdisjoint([path, *path.parents])]
    if not files:
        raise UserError(f"data.train matches only what the run itself wrote in {config.run_dir}")
    held = {file.path.resolve() for file in held_out}
    apart = [file for file in files if paths[file] not in held]
    if not apart:
        log.warning("data.valid names training files, so its figures are not held out")
    elif len(apart) < len(files):
        log.info("not training on %d files that are in data.valid", len(files) - len(apart))
    return apart or files


def _check_tokenizer(
    config: RunConfig, resumed: Checkpoint, tokenizer: Tokenizer, files: list[File]
) -> None:
    """The checkpoint has its own copy, so the original may be gone; but it may not be another."""
    path, unchanged = (
        config.tokenizer.path,
        config.tokenizer == resume.saved_config(resumed).tokenizer,
    )
    if unchanged and not (path and location(path).exists()):
        return
    named = config.tokenizer.build(files, config.objective.special_tokens)
    if named.fingerprint != tokenizer.fingerprint:
        raise resume.refusal(resumed, "the tokenizer is not the one that the run started with")
