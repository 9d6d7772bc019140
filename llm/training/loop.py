"""`llm.train`: the one training loop."""

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax
import jax.numpy as jnp

from llm import hardware, messages
from llm.checkpoint.folder import start_writing
from llm.checkpoint.series import survey
from llm.cluster import hosts
from llm.data.batches import prefetched
from llm.errors import Damaged, Diverged, Interrupted, Misjudged, UserError
from llm.evaluate.suite import Trial
from llm.files import location
from llm.model.cost import parameter_count, training_flops
from llm.objectives.base import OnDialogues
from llm.objectives.policy import Policy
from llm.objectives.preference import Dpo
from llm.training import evaluation, execution, remedies, resume, run_folder, signals
from llm.training.config import RunConfig
from llm.training.display import Display
from llm.training.job import Job, prepare
from llm.training.metrics import Row, as_row
from llm.training.online import Online
from llm.training.run_folder import RunFolder
from llm.training.scored import Scored
from llm.training.supply import Supply

log = logging.getLogger(__name__)

_PROFILED = range(3, 6)  # counted from this start; the first steps include set-up
_SUPPLIES: dict[type, type[Supply]] = {Dpo: Scored, Policy: Online, object: Supply}


class Result(NamedTuple):
    checkpoint: Path
    """The folder of the last step."""
    metrics: Row
    """The last row of `metrics.jsonl`."""


def train(config: RunConfig, from_step: int | None = None, *, always_raise: bool = False) -> Result:
    """Train to `train.steps`, going on from the latest checkpoint or from that of `from_step`.

    A signal in the last step is an interruption only if `always_raise`.
    """
    messages.show()
    hardware.start()
    hosts.require_same([config.model_dump(mode="json"), from_step], "run file and arguments")
    with (
        hosts.watched("reading or writing files", hosts.SLOW),
        contextlib.ExitStack() as to_the_end,
    ):
        try:
            with contextlib.ExitStack() as stack:
                result, signal = _train(config, from_step, stack, to_the_end)
            if signal and always_raise:
                raise Interrupted(signal, f"finished {config.run_dir}; run again to go on")
        except Interrupted, Diverged, Misjudged:  # raised in all; the first may still be saving
            hosts.barrier()
            raise
        hosts.barrier()
    return result


def _train(
    config: RunConfig,
    from_step: int | None,
    stack: contextlib.ExitStack,
    to_the_end: contextlib.ExitStack,
) -> tuple[Result, int]:
    """With the number of a signal that came too late to stop it, or 0."""
    run_dir = location(config.run_dir)
    if run_dir.is_file():
        raise UserError(f"run_dir: {run_dir} is a file; name a folder")
    # A new folder is made only after whatever can fail for a mistake of the user's.
    check_lock = run_folder.lock(run_dir, stack) if hosts.from_first(run_dir.exists) else None
    if hosts.from_first(lambda: run_folder.has_started_in(run_dir)):
        from_step = None  # going back again would undo what has been done since
    loop = _first_sound_start(config, run_dir, from_step)
    if not check_lock:
        check_lock = run_folder.lock(run_dir, stack)
        if any(survey(run_dir)):
            raise UserError(f"another job has just written to {run_dir}; start this one again")
    job = loop.job
    folder = RunFolder(run_dir, config.checkpoint, job.steps_done, check_lock, stack)
    if job.resumed and job.steps_done == config.train.steps:
        log.info("the run is finished; raise train.steps to extend it")
        return Result(job.resumed.folder, folder.last), 0
    with jax.set_mesh(job.plan.mesh), remedies.advice_on_memory(config, job.plan):
        loop.begin(folder)
        try:
            loop.run(folder, poll := to_the_end.enter_context(signals.deferred()))
        except Misjudged:
            if (step := int(folder.last.get("step", 0))) > loop.saved:
                loop.save(step, folder)
            raise
        folder.series.wait()
        return Result(folder.series.folder(config.train.steps), folder.last), poll()()


def _first_sound_start(config: RunConfig, run_dir: Path, from_step: int | None) -> "_Loop":
    starts = resume.starting_points(run_dir, from_step)
    for start, fallback in itertools.pairwise(starts):
        try:
            return _Loop(prepare(config, start))
        except Damaged as error:
            log.warning("%s; falling back to step %d", error, fallback.manifest.step)
    return _Loop(prepare(config, starts[-1] if starts else None))


class _Loop:
    """Creating it loads the state and compiles the step."""

    def __init__(self, job: Job) -> None:
        self.job, trainer = job, job.plan.trainer
        self.clock = self.slowest = 0.0
        self.saved = job.steps_done
        self.baseline: Row = {}
        peak = hardware.peak_flops(trainer.model.execution.dtype)
        with jax.set_mesh(job.plan.mesh), remedies.advice_on_memory(job.config, job.plan):
            hosts.barrier()  # the first collective waits only briefly for latecomers
            with hosts.watched("loading the weights", hosts.SLOW):
                self.state = jax.block_until_ready(job.initial_state())
            if job.steps_done == job.config.train.steps:
                return
            size = parameter_count(trainer.model.config)
            tokens = sum(data.tokens for data, _ in job.corpus.train)
            log.info("%s parameters, %s training tokens", f"{size:,}", f"{tokens:,}")
            if trainer.adapter:
                trained = sum(x.size for x in jax.tree.leaves(self.state.params))
                log.info("training %s parameters beside them", f"{trained:,}")
            execution.announce(job.plan)
            kind = next(s for k, s in _SUPPLIES.items() if isinstance(trainer.objective, k))
            self.supply = kind(job, self.state)
            if isinstance(trainer.objective, OnDialogues):
                read = job.config.train.steps * self.supply.job.share.batch_size
                log.info(
                    "the run is %.2f epochs", read / sum(rows.count for rows, _ in job.mixture)
                )
            started, batch = time.perf_counter(), self.supply.example()
            with hosts.watched("compiling", hosts.SLOW):
                self.step = trainer.compile(self.state, batch)
        log.info("compiled in %.1f s", time.perf_counter() - started)
        flops = training_flops(job.model, batch.row_shape, bool(trainer.adapter))
        self.ideal_seconds = job.config.train.batch_size * flops / peak

    def begin(self, folder: RunFolder) -> None:
        """What comes before the first step. A signal may end it at once, since nothing is lost."""
        job, done = self.job, self.job.steps_done
        if done:
            log.info("resuming after step %d", done)
        if reason := self.supply.objection(folder.last):
            raise Diverged(reason)
        self.supply.start(self.state, folder)
        # What does not fit should fail now, and not with steps unsaved.
        longest = [trial for trial in job.trials if trial.length == job.trials[-1].length]
        for name, value in self._evaluate(longest[:2]).items():
            log.info("step %d  %s %.4f", done, name, value)
        if job.held_out and isinstance(job.config.objective, OnDialogues) and not done:
            baseline = self.supply.validate(self.state)
            log.info("step 0  %s", "  ".join(f"{k} {v:.4f}" for k, v in baseline.items()))
            self.baseline = {f"initial_{name}": value for name, value in baseline.items()}

    def run(self, folder: RunFolder, poll: signals.Poll) -> None:
        job, config = self.supply.job, self.job.config
        done, last = job.steps_done, config.train.steps
        steps = grain.MapDataset.range(done + 1, last + 1)
        batches = prefetched(steps.map(lambda step: job.batches[config.train.batch_of(step) - 1]))
        with contextlib.closing(Display(done, last)) as display, contextlib.ExitStack() as trace:

            def report(row: Row) -> None:
                folder.write(row)
                display.show(row)

            # A step's figures are read after the next is under way, so the devices never idle.
            unread: Callable[[], Row] | None = None
            self.clock = time.perf_counter()
            for step in range(done + 1, last + 1):
                if config.profile and step - done == min(_PROFILED[0], last - done):
                    trace.enter_context(jax.profiler.trace(folder.profile))
                patience = (
                    max(1, 10 * self.slowest / hosts.timeout()) if self.slowest else hosts.SLOW
                )
                with hosts.watched(f"in step {step}", patience):
                    signalled = poll()
                    previous, unread = unread, self._launch(step, batches)
                    if previous:
                        report(previous())
                    folder.series.raise_if_failed()
                    stopping = signalled()
                    validating = job.held_out and (
                        step == last or step % config.validation.every == 0
                    )
                    evaluating = config.evaluate and (
                        step == last or step % config.evaluate.every == 0
                    )
                    saving = stopping or step == last or config.checkpoint.is_due(step)
                    traced = config.profile and step - done == _PROFILED[-1]
                    online = self.supply.samples
                    if not (validating or evaluating or saving or traced or online):
                        continue
                    row, unread = unread(), None
                objection = step < last and self.supply.objection(row)
                if traced:
                    trace.close()
                if validating and not (online and stopping and step < last):
                    try:
                        row |= self.supply.validate(self.state)
                    except Misjudged:
                        report(row)
                        raise
                if evaluating and (step == last or not stopping):
                    row |= self._evaluate(job.trials)
                report(row)
                if saving or objection:
                    self.save(step, folder)
                if objection:
                    raise Diverged(objection)
                if stopping and step < last:
                    raise Interrupted(stopping, f"saved step {step}; run again to resume")
                self.clock = time.perf_counter()

    def _launch(self, step: int, batches: Iterator[Any]) -> Callable[[], Row]:
        """Start a step. The result waits for it, and gives its row."""
        config, started = self.job.config, time.perf_counter()
        with hosts.watched(f"reading the batch of step {step}"):
            data = next(batches)
        batch, updates, known = self.supply.lesson(step, data, self.state)
        waited = time.perf_counter() - started
        optimizer = config.optimizer
        rate = optimizer.learning_rate * optimizer.schedule.factor(step, config.train.steps)
        self.state, figures = self.step(self.state, batch, rate)
        for _ in range(1, updates):  # the figures are the first update's, where nothing is clipped
            self.state, later = self.step(self.state, batch, rate)
            figures |= {
                "clip_fraction": later["clip_fraction"],
                "last_grad_norm": later["grad_norm"],
            }

        def read() -> Row:
            row = self.supply.reported(step, as_row(jax.device_get(figures)) | known)
            for name, value in row.items():
                if not math.isfinite(value):
                    raise self._diverged(step, f"{name} is {value}")
            began, self.clock = self.clock, time.perf_counter()
            seconds, tokens = self.clock - began, row.pop("tokens")
            self.slowest = max(self.slowest, seconds)
            used = tokens / batch.weights.size if config.objective.ragged else 1
            return {
                "step": step,
                "batch": config.train.batch_of(step),
                "loss": row.pop("loss"),
                **row,
                "learning_rate": rate,
                "tokens_per_second": tokens / seconds,
                "utilisation": updates * used * self.ideal_seconds / seconds,
                "data_wait_seconds": waited,
                **(self.baseline if step == 1 else {}),
            }

        return read

    def _evaluate(self, trials: list[Trial]) -> Row:
        if not trials:
            return {}
        trainer, tokenizer = self.job.plan.trainer, self.job.tokenizer
        model = evaluation.for_inference(trainer.model, trainer.running(self.state), tokenizer)
        return evaluation.evaluate(trials, model)

    def save(self, step: int, folder: RunFolder) -> None:
        with hosts.watched(f"saving step {step}", hosts.SLOW):
            self._save(step, folder)
        self.saved = step

    def _save(self, step: int, folder: RunFolder) -> None:
        if not _is_finite(self.state[:2]):  # the loss was taken before the update
            raise self._diverged(step, "the update is not finite")
        job = self.job
        write = functools.partial(
            start_writing,
            model=job.model,
            tokenizer=job.tokenizer,
            trees={name: tree for name, tree in self.state._asdict().items() if tree},
            adapter=job.plan.trainer.adapter,
            step=step,
            run=self.supply.record,
        )
        folder.save(step, write)

    def _diverged(self, step: int, cause: str) -> Diverged:
        train = self.job.config.train
        skipped = [*map(list, train.skip_batches), [train.batch_of(step)] * 2]
        return Diverged(
            f"{cause} at step {step}; earlier checkpoints are untouched. Go past it with "
            f"'train.skip_batches={skipped}', or start a run with a lower learning rate"
        )


@jax.jit
def _is_finite(state: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
