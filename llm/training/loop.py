"""`llm.train`: the one training loop."""

import contextlib
import functools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import grain
import jax
import jax.numpy as jnp

from llm import hardware, messages
from llm.checkpoint.folder import start_writing
from llm.checkpoint.series import Series, checkpoints_of
from llm.data.batches import prefetched
from llm.errors import Diverged, Interrupted, UserError
from llm.files import local_path
from llm.model.cost import parameter_count, training_flops
from llm.training.config import RunConfig
from llm.training.display import Display
from llm.training.job import Job, prepare
from llm.training.metrics import MetricsLog, Row, as_row
from llm.training.step import State, to_devices
from llm.training.validation import Validator

log = logging.getLogger(__name__)

_PROFILED = range(3, 6)  # counted from this start; the first steps include set-up


class Result(NamedTuple):
    checkpoint: Path
    metrics: Row
    """The last row of `metrics.jsonl`."""


def train(config: RunConfig, from_step: int | None = None) -> Result:
    """Train to `train.steps`, going on from the latest checkpoint or from that of `from_step`."""
    messages.show()
    known = checkpoints_of(local_path(config.run_dir)).keys()
    job = prepare(config, from_step)
    peak = hardware.peak_flops(job.plan.trainer.model.execution.dtype)
    with jax.set_mesh(job.plan.mesh), contextlib.ExitStack() as stack:
        # Whatever can fail for a mistake of the user's comes before the first write.
        loop = _Loop(job, peak) if job.steps_done < config.train.steps else None
        stack.enter_context(_locked(job.run_dir))
        if checkpoints_of(job.run_dir).keys() != known:
            raise UserError(f"another job has just written to {job.run_dir}; start this one again")
        series = Series(job.run_dir, config.checkpoint)
        series.go_back(job.steps_done)
        metrics = stack.enter_context(contextlib.closing(MetricsLog(job.run_dir, job.steps_done)))
        if loop:
            signals = stack.enter_context(_deferred_signals())
            stack.callback(series.wait)
            loop.run(series, metrics, signals)
        else:
            log.info("the run is finished; raise train.steps to extend it")
    return Result(checkpoints_of(job.run_dir)[config.train.steps].folder, metrics.last)


class _Loop:
    def __init__(self, job: Job, peak_flops: float) -> None:
        self.job, trainer = job, job.plan.trainer
        self.state = job.initial_state()
        size = parameter_count(trainer.model.config)
        log.info("%s parameters, %s training tokens", f"{size:,}", f"{job.tokens:,}")
        log.info("running on %s", job.plan)
        started = time.perf_counter()
        self.step = trainer.compile(self.state, to_devices(job.batches[0]))
        log.info("compiled in %.1f s", time.perf_counter() - started)
        self.validate = job.validation and Validator(trainer, job.validation, job.tokenizer)
        self.ideal_seconds = training_flops(trainer.model.config, job.batches[0]) / peak_flops
        self.clock = 0.0

    def run(self, series: Series, metrics: MetricsLog, signals: list[int]) -> None:
        job, config = self.job, self.job.config
        done, last = job.steps_done, config.train.steps
        if done:
            log.info("resuming after step %d", done)
        steps = grain.MapDataset.range(done + 1, last + 1)
        batches = prefetched(steps.map(lambda step: job.batches[config.train.batch_of(step) - 1]))
        with contextlib.closing(Display(done, last)) as display, contextlib.ExitStack() as trace:

            def report(row: Row) -> None:
                metrics.write(row)
                display.show(row)

            # A step's figures are read after the next is under way, so the devices never idle.
            unread: Callable[[], Row] | None = None
            self.clock = time.perf_counter()
            for step in range(done + 1, last + 1):
                if config.profile and step - done == min(_PROFILED[0], last - done):
                    trace.enter_context(jax.profiler.trace(job.run_dir / "profile"))
                previous, unread = unread, self._launch(step, batches)
                if previous:
                    report(previous())
                series.raise_if_failed()
                stopping = bool(signals)
                validating = self.validate and (step == last or step % config.validation.every == 0)
                saving = stopping or step == last or step % config.checkpoint.every == 0
                traced = config.profile and step - done == _PROFILED[-1]
                if not (validating or saving or traced):
                    continue
                row, unread = unread(), None
                if traced:
                    trace.close()
                if self.validate and validating:
                    row |= self.validate(self.state.params)
                report(row)
                if saving:
                    metrics.sync()
                    self._save(step, series)
                if stopping and step < last:
                    raise Interrupted(signals[0], f"saved step {step}; run again to resume")
                self.clock = time.perf_counter()

    def _launch(self, step: int, batches: Iterator[Any]) -> Callable[[], Row]:
        """Start a step. The result waits for it, and gives its row."""
        config, started = self.job.config, time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - started
        optimizer = config.optimizer
        rate = optimizer.learning_rate * optimizer.schedule.factor(step, config.train.steps)
        self.state, figures = self.step(self.state, to_devices(batch), rate)

        def read() -> Row:
            row = as_row(jax.device_get(figures))
            for name, value in row.items():
                if not math.isfinite(value):
                    raise self._diverged(step, f"{name} is {value}")
            began, self.clock = self.clock, time.perf_counter()
            return {
                "step": step,
                "batch": config.train.batch_of(step),
                "loss": row.pop("loss"),
                **row,
                "learning_rate": rate,
                "tokens_per_second": batch.token_count / (self.clock - began),
                "utilisation": self.ideal_seconds / (self.clock - began),
                "data_wait_seconds": waited,
            }

        return read

    def _save(self, step: int, series: Series) -> None:
        if not _is_finite(self.state):  # the loss was taken before the update
            raise self._diverged(step, "the update is not finite")
        job = self.job
        write = functools.partial(
            start_writing,
            model=job.plan.trainer.model.config,
            tokenizer=job.tokenizer,
            trees=self.state._asdict(),
            step=step,
            run=job.record,
        )
        series.save(step, write)

    def _diverged(self, step: int, cause: str) -> Diverged:
        train = self.job.config.train
        skipped = [*map(list, train.skip_batches), [train.batch_of(step)] * 2]
        return Diverged(
            f"{cause} at step {step}; earlier checkpoints are untouched. Go past it with "
            f"'train.skip_batches={skipped}', or start a run with a lower learning rate"
        )


@jax.jit
def _is_finite(state: State) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()


@contextlib.contextmanager
def _locked(run_dir: Path) -> Iterator[None]:
    run_dir.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(run_dir / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"another job is training in {run_dir}; stop it or change run_dir"
        ) from None
    with held:
        yield


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that the loop can save first. A second one acts at once."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # Python delivers signals to the main thread only

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def defer(number: int, _: Any) -> None:
        received.append(number)
        restore()

    previous = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        restore()
