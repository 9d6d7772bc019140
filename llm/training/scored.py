"""DPO's supply. The reference scores each row once, and the run folder keeps the scores."""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import logging
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from llm import messages
from llm.checkpoint import digests
from llm.cluster import hosts
from llm.data.batches import Rows, stacked
from llm.files import location, write_atomically
from llm.tokens import Batch
from llm.training import run_folder
from llm.training.job import Job
from llm.training.reference import Reference
from llm.training.run_folder import RunFolder
from llm.training.step import State
from llm.training.supply import Supply

log = logging.getLogger(__name__)

_SAVE_INTERVAL = 60  # seconds


class _Table:
    def __init__(self, rows: Rows, path: Path) -> None:
        self.rows, self._path, self.scores = rows, path, dict[int, np.ndarray]()

    def read(self, row: int, *draws: Any) -> Batch:
        batch = self.rows.read(row, *draws)
        scores = self.scores.get(row, np.full(2 * (row < self.rows.count), np.nan, np.float32))
        reference = np.pad(scores, (0, len(batch.weights) - len(scores)))
        return batch._replace(extras=batch.extras | {"reference": reference})

    def load(self) -> None:
        if hosts.from_first(self._path.exists):
            content = io.BytesIO(self._path.read_bytes())
            damage = zipfile.BadZipFile, ValueError, EOFError, KeyError  # they are scored again
            with contextlib.suppress(*damage), np.load(content) as saved:
                parts = np.split(saved["scores"], saved["counts"].cumsum()[:-1])
                self.scores = dict(zip(saved["rows"].tolist(), parts, strict=True))
        hosts.barrier()

    def save(self) -> None:
        if hosts.is_first() and (parts := list(self.scores.values())):
            counts, scores = list(map(len, parts)), np.concatenate(parts)
            np.savez(content := io.BytesIO(), rows=list(self.scores), counts=counts, scores=scores)
            write_atomically(self._path, content.getvalue())


class Scored(Supply):
    def __init__(self, job: Job, state: State) -> None:
        self._reference, config = Reference(job, state), job.config

        def table(rows: Rows, data: Any) -> _Table:
            identity = (
                self._reference.identity["digest"],
                job.plan.trainer.model.execution.dtype,
                config.rope and config.rope.model_dump(),
            )
            key = json.dumps(
                [identity, data.digest, data.wanted, data.low, data.high, config.train.seq_len]
            )
            name = f"{digests.of_bytes(key.encode())[:24]}.npz"
            return _Table(rows, location(config.run_dir) / run_folder.REFERENCE / name)

        mixture = zip(job.mixture, job.corpus.train, strict=True)
        self._tables = [table(rows, data) for (rows, _), (data, _) in mixture]
        self._tables += [table(job.held_out, job.corpus.valid)] if job.held_out else []
        super().__init__(self._reading(job, [each.read for each in self._tables]), state)
        self.record = job.record | {"reference": self._reference.identity}

    def start(self, state: State, folder: RunFolder) -> None:
        for table in self._tables:
            table.load()
        if all(len(table.scores) == table.rows.count for table in self._tables):
            return
        needs = zip(self._tables, self._needed(), strict=True)
        missing = [(table, sorted(rows - table.scores.keys())) for table, rows in needs]
        if not (total := sum(len(rows) for _, rows in missing)):
            return
        log.info("scoring %s rows with the reference", f"{total:,}")
        params, saved = self._reference.params(state), time.monotonic()
        with messages.progress("scoring", total) as advance:
            for table, rows in missing:
                try:
                    for some in itertools.batched(rows, self.job.share.batch_size, strict=False):
                        self._score(table, some, params)
                        advance(len(some))
                        if time.monotonic() - saved > _SAVE_INTERVAL:
                            table.save()
                            saved = time.monotonic()
                finally:
                    table.save()

    def _score(self, table: _Table, rows: tuple[int, ...], params: Any) -> None:
        read = [table.rows.read(row, 0, np.random.default_rng(0)) for row in rows]
        scores = self._reference.measure(params, stacked(read))
        for row, batch, found in zip(rows, read, scores, strict=True):
            table.scores[row] = found[: batch.extras["reply"].max() + 1].copy()

    def _needed(self) -> list[set[int]]:
        """The rows of each table that the remaining steps and the validation will read."""
        job, needed = self.job, [set[int]() for _ in self._tables]

        def note(table: int, row: int, *_: Any) -> int:
            needed[table].add(row)
            return row

        notes = [functools.partial(note, n) for n in range(len(needed))]
        walk = self._reading(dataclasses.replace(job, share=job.share.whole), notes)
        for step in range(job.steps_done + 1, job.config.train.steps + 1):
            walk.batches[job.config.train.batch_of(step) - 1]
            if all(
                len(seen) == rows.count
                for seen, (rows, _) in zip(needed, job.mixture, strict=False)
            ):
                break
        list(walk.validation or ())
        return [
            {n for n in seen if n < t.rows.count}
            for seen, t in zip(needed, self._tables, strict=True)
        ]

    @staticmethod
    def _reading(job: Job, readers: list[Any]) -> Job:
        """The job with other readers of its training rows, and then of its validation rows."""
        pairs = zip(job.mixture, readers, strict=False)
        return dataclasses.replace(
            job,
            mixture=[(rows._replace(read=read), weight) for (rows, weight), read in pairs],
            held_out=job.held_out and job.held_out._replace(read=readers[-1]),
        )
