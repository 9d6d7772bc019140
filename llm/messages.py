"""Progress and notices go to stderr, so that stdout holds only results."""

import logging

from rich.console import Console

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
