"""Training progress: a live bar on a terminal, plain lines elsewhere."""

import datetime
import logging
import math
import time

from rich.progress import BarColumn, Progress

from llm.messages import console
from llm.training.metrics import Row

log = logging.getLogger(__name__)

_LINE_INTERVAL = 10  # seconds


class Display:
    def __init__(self, steps_done: int, steps: int) -> None:
        self._steps, self._first = steps, steps_done
        self._bar = Progress(
            BarColumn(bar_width=10),
            "{task.description}",
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not (console.is_terminal and log.isEnabledFor(logging.INFO)),
        )
        self._task = self._bar.add_task("", total=steps, completed=steps_done)
        self._started, self._printed = time.monotonic(), -math.inf
        self._bar.start()

    def show(self, row: Row) -> None:
        step, now = int(row["step"]), time.monotonic()
        left = (now - self._started) / (step - self._first) * (self._steps - step)
        names: list[str] = [name for name in ("reward", "kl", "length") if name in row] or ["loss"]
        names += ["accuracy", "margin"] * ("margin" in row)
        line = (
            f"step {step}/{self._steps}  {''.join(f'{name} {row[name]:.3f}  ' for name in names)}"
            f"{row['tokens_per_second']:,.0f} tokens/s  {row['utilisation']:.0%} of peak  "
            f"{datetime.timedelta(seconds=round(left))} left"
        )
        self._bar.update(self._task, completed=step, description=line)
        if step == self._steps or (self._bar.disable and now - self._printed >= _LINE_INTERVAL):
            log.info(line)
            self._printed = now
        if held_out := [
            f"{k} {v:.4f}" for k, v in row.items() if k.startswith(("valid_", "eval_"))
        ]:
            log.info("step %d  %s", step, "  ".join(held_out))

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
