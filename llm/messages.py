"""Progress and notices go to stderr, so that stdout holds only results."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage())  # above a live progress bar, not through it


def show() -> None:
    """Print the `llm` logger's notices, unless the program has given it a handler of its own."""
    logger = logging.getLogger("llm")
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


@contextlib.contextmanager
def progress(what: str, total: float) -> Iterator[Callable[[float], None]]:
    """A bar, on a terminal only. Call the result with each amount that is done."""
    if not console.is_terminal:
        yield lambda _: None
        return
    with Progress(console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(what, total=total)
        yield lambda amount: bar.advance(task, amount)
