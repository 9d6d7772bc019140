"""The folder that a job writes. One job holds it at a time, and its first process writes."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from llm import buckets
from llm.checkpoint import series
from llm.checkpoint.series import CheckpointConfig, Series
from llm.cluster import hosts
from llm.cluster.membership import JOB
from llm.errors import UserError
from llm.files import make_folder, write_atomically
from llm.training import metrics
from llm.training.metrics import MetricsLog, Row

TOKENS, REFERENCE, _ROLLOUTS, _PROFILE, _JOB = "tokens", "reference", "rollouts", "profile", ".job"
OUTPUTS = (*series.OUTPUTS, *metrics.OUTPUTS, TOKENS, REFERENCE, _ROLLOUTS, _PROFILE)


def lock(run_dir: Path, stack: contextlib.ExitStack) -> Callable[[], None]:
    """Held until `stack` closes. The result raises if the lock has been lost since."""
    checks: list[Callable[[], None]] = [lambda: None]

    def take() -> None:
        make_folder(run_dir)
        checks.append(stack.enter_context(buckets.locked(run_dir / ".lock", wait=False)))

    hosts.from_first(take)
    if not hosts.all_see(run_dir):
        raise UserError(f"run_dir: {run_dir} must be on a shared file system, or on gs://")
    return checks[-1]


def has_started_in(run_dir: Path) -> bool:
    """Whether this is a restart of a job that has already set the folder in order."""
    mark = run_dir / _JOB
    return JOB in os.environ and mark.exists() and mark.read_bytes() == os.fsencode(os.environ[JOB])


class RunFolder:
    """Goes on after `step`. What later steps left is set aside."""

    def __init__(
        self,
        path: Path,
        config: CheckpointConfig,
        step: int,
        check_lock: Callable[[], None],
        stack: contextlib.ExitStack,
    ) -> None:
        self.series, self._check_lock = Series(path, config, check_lock), check_lock
        self._mirror = buckets.Mirror(path, stack, metrics.LOGS if hosts.is_first() else ())
        self.profile = self._mirror.folder / _PROFILE
        self._metrics = None
        if hosts.is_first():
            self.series.continue_from(step)
            for file in list(self._mirror.folder.glob(f"{_ROLLOUTS}/*.jsonl")):
                if file.stem.isdigit() and int(file.stem) > step:
                    self.series.set_aside(file)
            if JOB in os.environ:
                write_atomically(path / _JOB, os.fsencode(os.environ[JOB]))
            self._metrics = MetricsLog(self._mirror.folder, step)
        stack.callback(self._close)
        stack.callback(self.series.wait)
        self.last: Row = hosts.from_first(lambda: self._metrics.last if self._metrics else {})

    def write(self, row: Row) -> None:
        self.last = row
        if self._metrics:
            self._metrics.write(row)

    def keep_rollouts(self, step: int, text: str) -> None:
        if self._metrics:
            write_atomically(self._mirror.folder / _ROLLOUTS / f"{step:08}.jsonl", text.encode())

    def save(self, step: int, start_writing: Callable[[Path], Callable[[], None]]) -> None:
        if self._metrics:  # first, so that no checkpoint is ever ahead of the rows
            self._metrics.sync()
            self._upload()
        self.series.save(step, start_writing)

    def _upload(self) -> None:
        self._check_lock()
        self._mirror.upload()

    def _close(self) -> None:
        if self._metrics:
            self._metrics.close()
        self._upload()
