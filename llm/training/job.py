"""Turns a run file into everything that training needs. The run folder is not touched yet."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax

from llm import hardware
from llm.checkpoint.folder import Checkpoint
from llm.checkpoint.series import find_checkpoint
from llm.data.batches import training_batches, validation_batches
from llm.data.readers import File
from llm.data.store import TokenStore, open_store
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import local_path
from llm.model.config import ModelConfig
from llm.model.weights import initialise
from llm.tokens import Batch
from llm.training import resume
from llm.training.config import RunConfig
from llm.training.execution import Plan, plan
from llm.training.step import State


class Corpus(NamedTuple):
    tokenizer: Tokenizer
    train: list[tuple[TokenStore, float]]
    valid: TokenStore | None


@dataclasses.dataclass(frozen=True)
class Job:
    config: RunConfig
    plan: Plan
    tokenizer: Tokenizer
    batches: grain.MapDataset[Batch]
    validation: grain.MapDataset[Batch] | None
    tokens: int
    """In the training data."""
    record: dict[str, Any]
    origin: Checkpoint | None
    """Where the weights come from."""
    steps_done: int

    @property
    def run_dir(self) -> Path:
        return local_path(self.config.run_dir)

    def initial_state(self) -> State:
        """Call under the plan's mesh."""
        trainer = self.plan.trainer
        fresh = functools.partial(initialise, trainer.layout, self.config.seed)
        if self.origin is None:
            return trainer.start(fresh())
        like = jax.tree.map(self._on_mesh, jax.eval_shape(lambda: trainer.start(fresh())))
        params = self.origin.load("params", like.params)
        if not self.steps_done:
            return trainer.start(params)
        return State(params, self.origin.load("optimizer", like.optimizer))

    def _on_mesh(self, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = x.sharding.spec if x.sharding else jax.P()
        sharding = jax.NamedSharding(self.plan.mesh, spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def prepare(config: RunConfig, from_step: int | None = None) -> Job:
    hardware.start()
    resumed, origin = _starting_points(config, from_step)
    model, train = origin.manifest.model if origin else config.model, config.train
    plan(config, model)  # an impossible shape should not be found only after tokenizing
    corpus = _corpus(config, origin)
    record = resume.record(config, corpus.train)
    if resumed:
        resume.check_data(record, resumed)
    sizes = train.batch_size, train.seq_len
    return Job(
        config=config,
        plan=plan(config, _fitted(model, corpus.tokenizer, train.seq_len)),
        tokenizer=corpus.tokenizer,
        batches=training_batches(corpus.train, *sizes, config.seed),
        validation=corpus.valid
        and validation_batches(corpus.valid, *sizes, config.validation.batches),
        tokens=sum(store.tokens for store, _ in corpus.train),
        record=record,
        origin=origin,
        steps_done=resumed.manifest.step if resumed else 0,
    )


def prepare_data(config: RunConfig) -> Corpus:
    """Only the part of `prepare` that needs no accelerator."""
    return _corpus(config, _starting_points(config, None)[1])


def _starting_points(
    config: RunConfig, from_step: int | None
) -> tuple[Checkpoint | None, Checkpoint | None]:
    """The run's own checkpoint, and the one that its weights come from."""
    run_dir = local_path(config.run_dir)
    if run_dir.is_file():
        raise UserError(f"run_dir: {run_dir} is a file; name a folder")
    if resumed := resume.starting_point(run_dir, from_step):
        resume.check_config(config, resumed)
    return resumed, resumed or (find_checkpoint(config.init_from) if config.init_from else None)


def _corpus(config: RunConfig, origin: Checkpoint | None) -> Corpus:
    data = config.data
    groups, held_out = data.mixture(), data.files(data.valid)
    tokenizer = _tokenizer(config, origin, [file for group, _ in groups for file in group])
    store = functools.partial(open_store, tokenizer=tokenizer, cache=data.cache_dir)
    train = [(store(group), weight) for group, weight in groups]
    return Corpus(tokenizer, train, store(held_out) if held_out else None)


def _tokenizer(config: RunConfig, origin: Checkpoint | None, files: list[File]) -> Tokenizer:
    if origin is None:
        return config.tokenizer.build(files)
    tokenizer, path = origin.tokenizer(), config.tokenizer.path
    # The checkpoint has its own copy, so the original may be gone; but it may not be another one.
    named = config.tokenizer.build(files) if path and local_path(path).exists() else tokenizer
    if named.fingerprint != tokenizer.fingerprint:
        raise resume.refusal(origin, f"{path} is not the tokenizer that the run started with")
    return tokenizer


def _fitted(model: ModelConfig, tokenizer: Tokenizer, length: int) -> ModelConfig:
    if 0 < model.vocab_size < tokenizer.vocab_size:
        raise UserError(
            f"model.vocab_size ({model.vocab_size}) is smaller than the tokenizer's "
            f"({tokenizer.vocab_size}); leave it out"
        )
    size = model.vocab_size or tokenizer.vocab_size
    return model.replace(vocab_size=size, max_length=max(model.max_length, length))
