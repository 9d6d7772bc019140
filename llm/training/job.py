"""Turns a run file into everything that training needs. The run folder is not touched yet."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax

from llm import hardware
from llm.checkpoint.folder import Checkpoint
from llm.checkpoint.sources import open_source
from llm.checkpoint.tensors import Source
from llm.data.batches import training_batches, validation_batches
from llm.data.readers import File
from llm.data.store import TokenStore, open_store
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import local_path
from llm.model.config import ModelConfig
from llm.model.transformer import layout_of
from llm.model.weights import initialise
from llm.tokens import Batch
from llm.training import resume
from llm.training.config import RunConfig
from llm.training.execution import Plan, plan
from llm.training.step import State

log = logging.getLogger(__name__)

_OUTPUTS: tuple[str, ...] = ("checkpoints", "set_aside", "tensorboard", "profile", "loss.png")
_OUTPUTS += ("metrics.jsonl", "metrics.discarded.jsonl")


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
    origin: Source | None
    """Where the weights come from."""
    resumed: Checkpoint | None

    @property
    def run_dir(self) -> Path:
        return local_path(self.config.run_dir)

    @property
    def steps_done(self) -> int:
        return self.resumed.manifest.step if self.resumed else 0

    def initial_state(self) -> State:
        """Call under the plan's mesh."""
        trainer, seed = self.plan.trainer, self.config.seed
        if self.origin is None:
            return trainer.start(initialise(trainer.layout, seed))
        abstract = jax.eval_shape(lambda: trainer.start(initialise(trainer.layout, seed)))
        like = jax.tree.map(self._on_mesh, abstract)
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

    def _on_mesh(self, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = x.sharding.spec if x.sharding else jax.P()
        sharding = jax.NamedSharding(self.plan.mesh, spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def prepare(config: RunConfig, from_step: int | None = None) -> Job:
    hardware.start()
    resumed, origin = _starting_points(config, from_step)
    objective, size, length = config.objective, config.train.batch_size, config.train.seq_len
    model = objective.adapt(origin.model if origin else config.model)
    if "dropout" in config.model.model_fields_set:
        model = model.replace(dropout=config.model.dropout)
    longest = max(length, getattr(objective, "target_len", None) or 0)
    plan(config, _fitted(model, 1, longest))  # so that a bad shape is found before tokenizing
    corpus = _corpus(config, origin)
    record = resume.record(config, corpus.train)
    if resumed:
        resume.check_data(record, resumed)
    model = _fitted(model, corpus.tokenizer.vocab_size, longest)
    rows = functools.partial(objective.rows, length=length, tokenizer=corpus.tokenizer, model=model)
    mixture = [(rows(store), weight) for store, weight in corpus.train]
    held_out = corpus.valid and rows(corpus.valid)
    return Job(
        config=config,
        plan=plan(config, model),
        tokenizer=corpus.tokenizer,
        batches=training_batches(mixture, size, config.seed, noisy=model.dropout > 0),
        validation=validation_batches(held_out, size, config.validation.batches)
        if held_out
        else None,
        tokens=sum(store.tokens for store, _ in corpus.train),
        record=record,
        origin=origin,
        resumed=resumed,
    )


def prepare_data(config: RunConfig) -> Corpus:
    """Only the part of `prepare` that needs no accelerator."""
    return _corpus(config, _starting_points(config, None)[1])


def _starting_points(
    config: RunConfig, from_step: int | None
) -> tuple[Checkpoint | None, Source | None]:
    """The run's own checkpoint, and the one that its weights come from."""
    run_dir = local_path(config.run_dir)
    if run_dir.is_file():
        raise UserError(f"run_dir: {run_dir} is a file; name a folder")
    if resumed := resume.starting_point(run_dir, from_step):
        resume.check_config(config, resumed)
    return resumed, resumed or (open_source(config.init_from) if config.init_from else None)


def _corpus(config: RunConfig, origin: Source | None) -> Corpus:
    data, columns = config.data, config.objective.columns
    held_out = data.files(data.valid, columns)
    groups = [
        (_trainable(config, files, held_out), weight) for files, weight in data.mixture(columns)
    ]
    tokenizer = _tokenizer(config, origin, [file for group, _ in groups for file in group])
    store = functools.partial(open_store, tokenizer=tokenizer, cache=data.cache_dir)
    train = [(store(group), weight) for group, weight in groups]
    return Corpus(tokenizer, train, store(held_out) if held_out else None)


def _trainable(config: RunConfig, files: list[File], held_out: list[File]) -> list[File]:
    """A folder or a glob may also take in the validation files, and the run's own outputs."""
    outputs = {local_path(config.run_dir).resolve() / name for name in _OUTPUTS}
    paths = {file: file.path.resolve() for file in files}
    files = [file for file, path in paths.items() if outputs.isdisjoint([path, *path.parents])]
    held = {file.path.resolve() for file in held_out}
    apart = [file for file in files if paths[file] not in held]
    if not apart:
        log.warning("data.valid names training files, so its figures are not held out")
    elif len(apart) < len(files):
        log.info("not training on %d files that are in data.valid", len(files) - len(apart))
    return apart or files


def _tokenizer(config: RunConfig, origin: Source | None, files: list[File]) -> Tokenizer:
    if origin is None:
        return config.tokenizer.build(files, config.objective.special_tokens)
    tokenizer, path = origin.tokenizer(), config.tokenizer.path
    if not isinstance(origin, Checkpoint) or config.init_from:
        return tokenizer
    # The checkpoint has its own copy, so the original may be gone; but it may not be another one.
    unchanged = config.tokenizer == resume.saved_config(origin).tokenizer
    if unchanged and not (path and local_path(path).exists()):
        return tokenizer
    named = config.tokenizer.build(files, config.objective.special_tokens)
    if named.fingerprint != tokenizer.fingerprint:
        raise resume.refusal(origin, "the tokenizer is not the one that the run started with")
    return tokenizer


def _fitted(model: ModelConfig, vocab_size: int, length: int) -> ModelConfig:
    if 0 < model.vocab_size < vocab_size:
        raise UserError(
            f"model.vocab_size ({model.vocab_size}) is smaller than the tokenizer's "
            f"({vocab_size}); leave it out"
        )
    if model.max_length:
        model.check_length(length)
    size = model.vocab_size or max(vocab_size, model.start_id + 1)
    return model.replace(vocab_size=size, max_length=max(model.max_length, length))
