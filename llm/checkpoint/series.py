"""The checkpoints of a run: finding them, adding to them, and deleting the old ones."""

import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from llm.checkpoint.folder import MANIFEST, Checkpoint
from llm.config import Config, Count
from llm.files import read_json, write_json

log = logging.getLogger(__name__)


class CheckpointConfig(Config):
    every: Count = 500
    keep: Count | None = 3
    """How many of the latest to keep; None keeps all."""
    keep_every: Count | None = None
    """Steps that are multiples of this are kept too."""


def checkpoints_of(run_dir: Path) -> dict[int, Checkpoint]:
    """A finished checkpoint for each step, oldest first."""
    return {each.manifest.step: each for each in _all_checkpoints(run_dir)}


def _all_checkpoints(run_dir: Path) -> list[Checkpoint]:
    """With users' copies, which may share a step."""
    found = [Checkpoint(path.parent) for path in run_dir.glob(f"checkpoints/[!.]*/{MANIFEST}")]
    return sorted(found, key=lambda each: (each.manifest.step, each.folder))


class Series:
    """Writes in the background. A checkpoint gets its name only when it is whole.

    A ledger lists the folders that were written here, and only those are ever deleted.
    """

    def __init__(self, run_dir: Path, config: CheckpointConfig) -> None:
        self._run_dir, self._config = run_dir, config
        self._root = run_dir / "checkpoints"
        self._ledger = self._root / "written.json"
        self._scratch = self._root / ".unfinished"
        self._aside = run_dir / "set_aside" / time.strftime("%Y-%m-%d_%H-%M-%S")
        self._pool = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        shutil.rmtree(self._scratch, ignore_errors=True)
        listed = read_json(self._ledger) if self._ledger.exists() else []
        self._record({step for step in listed if self.folder(step).exists()})
        for folder in self._root.glob("*/"):
            if not (folder / MANIFEST).exists():
                log.warning("%s has no %s, so it is ignored and left alone", folder, MANIFEST)

    def folder(self, step: int) -> Path:
        return self._root / f"{step:07}"

    def save(self, step: int, start_writing: Callable[[Path], Callable[[], None]]) -> None:
        self.wait()
        finish = start_writing(self._scratch)
        self._saving = self._pool.submit(self._commit, step, finish)

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def go_back(self, step: int) -> None:
        """Move later checkpoints out of the way. Newest first, so that a kill leaves no gap."""
        for checkpoint in reversed(_all_checkpoints(self._run_dir)):
            if (later := checkpoint.manifest.step) > step:
                self._set_aside(checkpoint.folder)
                self._record(self._written - {later})

    def _commit(self, step: int, finish: Callable[[], None]) -> None:
        finish()
        if self.folder(step).exists():
            self._set_aside(self.folder(step))
        self._record(self._written | {step})
        self._scratch.rename(self.folder(step))
        keep, keep_every = self._config.keep, self._config.keep_every
        for old in sorted(self._written)[:-keep] if keep else []:
            if not keep_every or old % keep_every:
                if self.folder(old).exists():
                    # Renamed first, so that a half-deleted one never looks whole.
                    shutil.rmtree(self.folder(old).rename(self._scratch))
                self._record(self._written - {old})

    def _record(self, written: set[int]) -> None:
        self._written = written
        write_json(self._ledger, sorted(written))

    def _set_aside(self, folder: Path) -> None:
        self._aside.mkdir(parents=True, exist_ok=True)
        log.warning("moved %s to %s", folder, folder.rename(self._aside / folder.name))
