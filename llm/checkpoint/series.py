"""The checkpoints of a run: finding them, adding to them, and deleting the old ones."""

import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from llm.checkpoint.folder import MANIFEST, Checkpoint
from llm.cluster import hosts
from llm.config import Config, Count
from llm.errors import Damaged
from llm.files import is_remote, make_folder, read_json, remove_folder, write_json

log = logging.getLogger(__name__)

OUTPUTS = _ROOT, _ASIDE = "checkpoints", "set_aside"


class CheckpointConfig(Config):
    every: Count = 500
    """The last step is saved too."""
    keep: Count | None = 3
    """How many of the latest to keep; `null` keeps all."""
    keep_every: Count | None = None
    """Steps that are multiples of this are kept too."""
    at: tuple[Count, ...] = ()
    """Further steps that are saved, and kept."""

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or step in self.at


def folder_of(run_dir: Path, step: int) -> Path:
    return run_dir / _ROOT / f"{step:07}"


def survey(run_dir: Path) -> tuple[list[Checkpoint], list[Damaged]]:
    """The finished checkpoints, oldest first, and what is wrong with those that do not open.

    Users' copies are among them, so two may share a step.
    """
    found, damaged = [], []
    for folder in _folders(run_dir / _ROOT):
        try:
            if (folder / MANIFEST).exists():
                found.append(Checkpoint(folder))
        except Damaged as error:
            damaged.append(error)
    return sorted(found, key=lambda each: (each.manifest.step, str(each.folder))), damaged


def _folders(root: Path) -> list[Path]:
    return [path for path in root.glob("*") if path.is_dir() and not path.name.startswith(".")]


class Series:
    """Writes in the background. Every process saves its arrays, and the first does all else.

    A ledger lists the folders that were written here, and only those are ever deleted. On a disk,
    a checkpoint gets its name only when it is whole. A bucket cannot rename, so there only the
    manifest tells: it comes last and goes first.
    """

    def __init__(
        self, run_dir: Path, config: CheckpointConfig, check_lock: Callable[[], None]
    ) -> None:
        self._run_dir, self._config, self._check_lock = run_dir, config, check_lock
        self._root, self._remote = run_dir / _ROOT, is_remote(run_dir)
        self._ledger = self._root / "written.json"
        self._aside = run_dir / _ASIDE / time.strftime("%Y-%m-%d_%H-%M-%S")
        self._pool = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._written: set[int] = set()

    def folder(self, step: int) -> Path:
        return folder_of(self._run_dir, step)

    def continue_from(self, step: int) -> None:
        """Clear away what a killed job left, and move later checkpoints out of the way."""
        for left in self._root.glob(".unfinished*"):
            remove_folder(left)
        try:
            listed = set(map(int, read_json(self._ledger))) if self._ledger.exists() else set()
        except ValueError, TypeError:
            log.warning("%s is damaged, so the checkpoints so far are all kept", self._ledger)
            listed = set()
        for each in listed:
            if self._remote and not (self.folder(each) / MANIFEST).exists():
                remove_folder(self.folder(each))
        self._record({each for each in listed if self.folder(each).exists()})
        for folder in _folders(self._root):
            if not (folder / MANIFEST).exists():
                log.warning("%s has no %s, so it is ignored and left alone", folder, MANIFEST)
        for checkpoint in reversed(survey(self._run_dir)[0]):  # so that a kill leaves no gap
            if checkpoint.manifest.step > step:
                self.set_aside(checkpoint.folder)
        # What is left of later steps has a damaged manifest.
        for later in sorted(each for each in self._written if each > step):
            self.set_aside(self.folder(later))

    def save(self, step: int, start_writing: Callable[[Path], Callable[[], None]]) -> None:
        self.wait()
        with hosts.watched(f"starting to save step {step}", hosts.SLOW):
            draft = self._root / hosts.from_first(lambda: self._begin(step).name)
            finish = start_writing(draft)
        self._saving = self._pool.submit(self._commit, step, draft, finish)

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            with hosts.watched("finishing a save", hosts.SLOW):
                saving.result()

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def set_aside(self, folder: Any) -> None:
        make_folder(self._aside)
        moved: Any = self._aside / folder.name
        if self._remote:
            for name in sorted(folder.fs.find(folder.path), key=lambda n: n.endswith(MANIFEST)):
                folder.fs.cp_file(name, moved.path + name.removeprefix(folder.path))
            self._delete(folder)
        else:
            folder.rename(moved)
        log.warning("moved %s to %s", folder, moved)
        self._record({step for step in self._written if self.folder(step) != folder})

    def _begin(self, step: int) -> Path:
        """Where to write."""
        self._check_lock()
        if self.folder(step).exists():
            self.set_aside(self.folder(step))
        if self._remote:
            self._record(self._written | {step})
            return self.folder(step)
        make_folder(draft := self._scratch())
        return draft

    def _scratch(self) -> Path:
        """A new name each time: over NFS, other hosts would follow an old one through a rename."""
        return self._root / f".unfinished-{uuid.uuid4().hex}"

    def _commit(self, step: int, draft: Path, finish: Callable[[], None]) -> None:
        finish()
        if not hosts.is_first():
            return
        self._check_lock()
        if not self._remote:
            self._record(self._written | {step})
            draft.rename(self.folder(step))
        keep, keep_every = self._config.keep, self._config.keep_every
        for old in sorted(self._written)[:-keep] if keep else []:
            if (not keep_every or old % keep_every) and old not in self._config.at:
                self._delete(self.folder(old))
                self._record(self._written - {old})

    def _delete(self, folder: Path) -> None:
        """So that a half-deleted one never looks whole."""
        if self._remote:
            (folder / MANIFEST).unlink(missing_ok=True)
            remove_folder(folder)
        elif folder.exists():
            remove_folder(folder.rename(self._scratch()))

    def _record(self, written: set[int]) -> None:
        self._written = written
        write_json(self._ledger, sorted(written))
