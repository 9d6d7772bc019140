"""A run's tokenizer and its tokenized data."""

import functools
import itertools
import logging
import zlib
from pathlib import Path
from typing import NamedTuple

from llm.checkpoint.folder import Checkpoint
from llm.checkpoint.tensors import Source
from llm.cluster import hosts
from llm.data import chat, templates
from llm.data.dialogues import Dialogue, read_dialogues
from llm.data.readers import File
from llm.data.selection import Selection
from llm.data.store import STORE_NAME, TokenStore, open_store
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import cache_folder, location
from llm.objectives.base import OnDialogues
from llm.objectives.preference import RewardModel
from llm.training import resume, run_folder
from llm.training.config import RunConfig

log = logging.getLogger(__name__)

type Data = TokenStore | Selection


class Corpus(NamedTuple):
    tokenizer: Tokenizer
    train: list[tuple[Data, float]]
    valid: Data | None


class Files(NamedTuple):
    groups: list[tuple[list[File], float]]
    held_out: list[File]

    @property
    def train(self) -> list[File]:
        return [file for group, _ in self.groups for file in group]


def files_of(config: RunConfig) -> Files:
    data, columns = config.data, config.objective.columns(config.train.seq_len)
    held_out = data.files(data.valid, columns)
    groups = [
        (_trainable(config, group, held_out), share) for group, share in data.mixture(columns)
    ]
    files = Files(groups, held_out)
    names = repr([file.path.name for file in files.train + held_out])
    hosts.require_same(zlib.crc32(names.encode()), "data files; put them on shared storage")
    return files


def tokenizer_of(
    config: RunConfig, files: Files, origin: Source | None, resumed: bool
) -> Tokenizer:
    objective = config.objective
    if origin is None:
        tokenizer = config.tokenizer.build(files.train, objective.special_tokens)
    else:
        tokenizer = origin.tokenizer()
    if resumed and isinstance(origin, Checkpoint) and not config.init_from:
        _check_tokenizer(config, origin, tokenizer, files.train)
    if not resumed and isinstance(objective, OnDialogues):
        wanted = objective.columns(config.train.seq_len)
        rows = (read_dialogues(file.path, wanted) for file in files.train + files.held_out)
        firsts = [row for each in rows for row in itertools.islice(each, 1)]
        for fields in dict.fromkeys(", ".join(row.fields) for row in firsts):
            log.info("reading the fields %s", fields)
        if objective.chat is not False:
            _settle_template(objective, tokenizer, firsts)
        elif isinstance(objective, RewardModel):  # or it would be given replies in the template
            templates.remove_template(tokenizer)
    return tokenizer


def open_corpus(config: RunConfig, origin: Source | None, resumed: bool) -> Corpus:
    files, objective = files_of(config), config.objective
    tokenizer = tokenizer_of(config, files, origin, resumed)
    store = functools.partial(open_store, tokenizer=tokenizer, root=_store_root(config))
    if not isinstance(objective, OnDialogues):
        train: list[tuple[Data, float]] = [(store(group), share) for group, share in files.groups]
        return Corpus(tokenizer, train, store(files.held_out) if files.held_out else None)

    def select(group: list[File], split: str, *share: float) -> Selection:
        found = Selection(store(group), objective.columns(config.train.seq_len), split, *share)
        found.report()
        return found

    part, valid = objective.valid_fraction, None
    train = [(select(group, "train", part, 1), share) for group, share in files.groups]
    if files.held_out or part:
        valid = select(files.held_out or list(dict.fromkeys(files.train)), "valid", 0, part or 1)
    return Corpus(tokenizer, train, valid)


def _settle_template(objective: OnDialogues, tokenizer: Tokenizer, firsts: list[Dialogue]) -> None:
    if objective.chat_template:
        templates.give_template(tokenizer, objective.chat_template)
    elif not chat.template_of(tokenizer):
        if objective.chat == "auto" and not any(row.suits_chat for row in firsts):
            return log.info("the model has no chat template, so texts are joined as they are")
        log.info("the model has no chat template, so it gets a plain one")
        templates.give_template(tokenizer, None)
    templates.stop_at_end_of_turn(tokenizer)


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
    if config.data.cache_dir and (cache := location(config.data.cache_dir).resolve()).exists():
        # Only the stores, since that folder may hold the data too.
        outputs.update(cache.glob(f"{STORE_NAME}/"), cache.glob(f"{STORE_NAME}.lock"))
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
