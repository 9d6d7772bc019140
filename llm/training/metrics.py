"""A run's figures on disk: `metrics.jsonl`, TensorBoard events and `loss.png`."""

import contextlib
import io
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llm.files import write_atomically

type Row = dict[str, float]
LOGS = _ROWS, _DISCARDED = "metrics.jsonl", "metrics.discarded.jsonl"
_BOARD, _PLOT = "tensorboard", "loss.png"
OUTPUTS = *LOGS, _BOARD, _PLOT
_PLOT_INTERVAL = 60  # seconds
_OF_ROLLOUTS = "reward", "kl", "entropy", "length", "truncated"


def as_row(figures: dict[str, np.ndarray]) -> Row:
    """A figure with a value for each layer and expert is reported by its extremes."""
    row: dict[str, np.ndarray] = {}
    for name, value in figures.items():
        extremes = {f"{name}_min": value.min(), f"{name}_max": value.max()}
        row |= extremes if value.ndim else {name: value}
    return {name: float(value) for name, value in row.items()}


class MetricsLog:
    """Continues after `step`. Rows of later steps move to a file beside it."""

    def __init__(self, run_dir: Path, step: int) -> None:
        self._path = run_dir / _ROWS
        self._path.touch()
        self.last: Row = {}
        with self._path.open("r+b") as file:
            end = 0
            for line, row in _rows(self._path, step):
                end, self.last = end + len(line), row or self.last
            file.seek(end)
            if file.peek(1):
                with (run_dir / _DISCARDED).open("ab") as discarded:
                    shutil.copyfileobj(file, discarded)
            file.truncate(end)
        self._file = self._path.open("a")
        self._board = _Board(run_dir / _BOARD, step)
        self._next_plot = time.monotonic() + _PLOT_INTERVAL

    def write(self, row: Row) -> None:
        print(json.dumps(row), file=self._file, flush=True)
        self._board.write(row)

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        if (started := time.monotonic()) > self._next_plot:
            self._plot()
            now = time.monotonic()  # it reads all rows, so a long run is drawn less often
            self._next_plot = now + max(_PLOT_INTERVAL, 200 * (now - started))

    def close(self) -> None:
        self._file.close()
        self._board.close()
        self._plot()

    def _plot(self) -> None:
        from matplotlib.figure import Figure  # slow to import

        if not (first := next((row for _, row in _rows(self._path) if row), None)):
            return
        names = ["loss", "accuracy", "margin"] if "margin" in first else ["loss"]
        names = [n for n in _OF_ROLLOUTS if n in first] if "kl" in first else names
        names[1:1] = [name for name in first if name.startswith("reward_")]
        keys = ["step", *names, *(f"valid_{name}" for name in names)]
        rows = ([row.get(key, np.nan) for key in keys] for _, row in _rows(self._path))
        table = dict(zip(keys, np.fromiter(rows, (float, len(keys))).T, strict=True))
        figure = Figure(figsize=(8, max(4.5, 1.8 * len(names))), layout="constrained")
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for axes, name in zip(panels, names, strict=True):
            axes.plot(table["step"], table[name], linewidth=0.8, label="training")
            valid = np.append(first.get(f"initial_valid_{name}", np.nan), table[f"valid_{name}"])
            if (known := ~np.isnan(valid)).any():
                steps = np.append(0, table["step"])[known]
                axes.plot(steps, valid[known], "o-", markersize=4, label="validation")
            axes.set(ylabel="loss (nats a token)" if names == ["loss"] else name)
            axes.grid(alpha=0.3)
        panels[0].legend()
        panels[-1].set(xlabel="step")
        figure.savefig(picture := io.BytesIO(), dpi=120)
        write_atomically(self._path.with_name(_PLOT), picture.getvalue())


class _Board:
    """TensorBoard's events. tensorboardX's own thread dies on a full disk, and then blocks us."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter  # slow to import
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        folder.mkdir(exist_ok=True)
        # An absolute path, because tensorboardX reads a prefix such as `s3:` as a service. With
        # the suffix, a restart within a second gets its own file.
        self._file = EventsWriter(str(folder.absolute() / "events"), f".{time.time_ns()}")
        self._event, self.close = Event, self._file.close
        restart = SessionLog(status=SessionLog.START)  # hides the events from this step on
        self._file.write_event(Event(wall_time=time.time(), step=step + 1, session_log=restart))

    def write(self, row: Row) -> None:
        for name, value in row.items():
            if name not in ("step", "batch"):
                event = self._event(wall_time=time.time(), step=row["step"])
                event.summary.value.add(tag=name, simple_value=value)
                self._file.write_event(event)
        self._file.flush()


def _rows(path: Path, last_step: float = np.inf) -> Iterator[tuple[bytes, Row]]:
    """Up to `last_step`, or to a line that a kill left unfinished."""
    with path.open("rb") as file, contextlib.suppress(ValueError, AttributeError):
        for line in file:
            row = json.loads(line) if line.strip() else {}
            if not line.endswith(b"\n") or row.get("step", 0) > last_step:
                return
            yield line, row
