"""What stands between the data and the step: nothing, unless an objective needs the model there."""

import functools
from typing import Any, NamedTuple

from llm.tokens import Batch
from llm.training.feeding import to_devices
from llm.training.job import Job
from llm.training.metrics import Row
from llm.training.run_folder import RunFolder
from llm.training.step import State
from llm.training.validation import Validator


class Lesson(NamedTuple):
    batch: Batch
    """On the devices."""
    updates: int = 1
    figures: Row = {}  # noqa: RUF012


class Supply:
    """Creating it may fail for a mistake of the user's, so it leaves the run folder alone."""

    samples = False
    """Whether a batch comes from the weights, so that it waits for the step before."""

    def __init__(self, job: Job, state: State) -> None:
        self.job, self.record = job, job.record

    def example(self) -> Batch:
        """To compile for."""
        return to_devices(self.job.batches[0], self.job.share)

    def start(self, state: State, folder: RunFolder) -> None:
        """Once the folder is this job's."""

    def lesson(self, step: int, data: Any, state: State) -> Lesson:
        return Lesson(to_devices(data, self.job.share))

    def reported(self, step: int, row: Row) -> Row:
        return row

    def objection(self, row: Row) -> str | None:
        """Why the run may not go on after this row."""
        return None

    def validate(self, state: State) -> Row:
        return self._validator(state)

    @functools.cached_property
    def _validator(self) -> Validator:
        job = self.job
        assert job.validation
        return Validator(job.plan.trainer, job.validation, job.share, job.tokenizer)
