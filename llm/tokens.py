"""What a model reads, and what it is trained to predict."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np


class Tokens(NamedTuple):
    """Three int32 arrays of shape [B, T], on the host or on devices."""

    ids: Any
    segments: Any
    """0 marks padding. A token sees only tokens of its own segment."""
    positions: Any
    """Counted from the start of the token's segment."""

    @classmethod
    def padded(cls, rows: Sequence[Sequence[int]], length: int) -> Self:
        """One segment for each row, padded on the right."""
        ids, segments = np.zeros((2, len(rows), length), np.int32)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
            segments[index, : len(row)] = 1
        return cls(ids, segments, np.arange(length, dtype=np.int32) * segments)


class Batch(NamedTuple):
    tokens: Tokens
    targets: Any
    """int32 [B, T]."""
    weights: Any
    """float32 [B, T]: how much each target counts in the loss."""
