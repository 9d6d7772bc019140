"""What a model reads, and what it is trained to predict."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

BRANCHES = 1024
"""Where replies share a prompt, its segment is a multiple of this, and theirs are the next ones."""


class Tokens(NamedTuple):
    """Arrays of shape [B, T], on the host or on devices."""

    ids: Any
    segments: Any
    """0 marks padding. A token sees only tokens of its own segment."""
    positions: Any
    """Counted from the start of the token's segment."""
    noise: Any = None
    """A random uint32 for each token, which turns dropout on."""

    @classmethod
    def padded(cls, rows: Sequence[Sequence[int]], length: int) -> Self:
        """One segment for each row, padded on the right."""
        ids, segments = np.zeros((2, len(rows), length), np.int32)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
            segments[index, : len(row)] = 1
        return cls(ids, segments, np.arange(length, dtype=np.int32) * segments)


def bucket(length: int, smallest: int) -> int:
    """Rounds up to one of four sizes an octave, so that new lengths rarely compile."""
    step = max(smallest, 1 << max(0, length.bit_length() - 3))
    return max(1, -(-length // step)) * step


def truncated(ids: list[int], length: int | None) -> list[int]:
    """Keeps the end token."""
    return ids[:-1][: length - 1] + ids[-1:] if length else ids


class Batch(NamedTuple):
    tokens: Tokens
    targets: Any
    """int32 [B, T]."""
    weights: Any
    """float32 [B, T]: how much each target counts in the loss."""
    source: Tokens | None = None
    """What an encoder-decoder encodes. A target sees the source segment of its own number."""
    picks: Any = None
    """int32 [B, P]: the places that have targets, if not all do. Targets are then [B, P] too."""
    extras: Any = None
    """What else an objective reads of each token, as a dictionary of arrays [B, T]."""

    @property
    def token_count(self) -> Any:
        return sum((side.segments != 0).sum() for side in (self.tokens, self.source) if side)

    @property
    def row_shape(self) -> RowShape:
        source = self.source.ids.shape[1] if self.source else 0
        return RowShape(self.tokens.ids.shape[1], self.targets.shape[1], source)


class RowShape(NamedTuple):
    length: int
    targets: int
    source: int = 0
    extras: tuple[tuple[str, str], ...] = ()
    """Their names and types."""

    def batch(self, blank: Callable[[int, str], Any], noisy: bool) -> Batch:
        """Of the arrays that `blank(length, dtype)` makes."""

        def tokens(length: int) -> Tokens:
            ids = blank(length, "int32")
            return Tokens(ids, ids, ids, blank(length, "uint32") if noisy else None)

        targets = blank(self.targets, "int32")
        source = tokens(self.source) if self.source else None
        picks = None if self.targets == self.length else targets
        extras = {name: blank(self.length, dtype) for name, dtype in self.extras} or None
        weights = blank(self.targets, "float32")
        return Batch(tokens(self.length), targets, weights, source, picks, extras)
