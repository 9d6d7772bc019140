"""Confidence intervals of 95%."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

_Z = 1.959964


def of_scores(scores: Sequence[float]) -> list[float]:
    """Wilson's, which has a width at 0 and 1 too. For partial scores it errs on the wide side."""
    mean, pull = np.mean(scores), _Z**2 / len(scores)
    half = np.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return ((mean + pull / 2 + np.array([-half, half])) / (1 + pull)).clip(0, 1).tolist()


def of_series(values: np.ndarray) -> list[float] | None:
    """Of a mean of neighbours that are alike, from the means of up to 32 long stretches."""
    if (count := min(32, len(values) // 16)) < 2:
        return None
    means = [part.mean() for part in np.array_split(values, count)]
    half = stdtrit(count - 1, 0.975) * np.std(means, ddof=1) / np.sqrt(count)
    return [float(values.mean() - half), float(values.mean() + half)]


class Series:
    """Values of any number, kept as the means of ever longer blocks."""

    MOST = 1 << 20

    def __init__(self) -> None:
        self._means, self._rest, self._block = np.zeros(0), np.zeros(0), 1

    def extend(self, values: np.ndarray) -> None:
        means, self._rest = _in_blocks(np.append(self._rest, values), self._block)
        self._means = np.append(self._means, means)
        while len(self._means) > self.MOST:
            self._means, odd = _in_blocks(self._means, 2)
            self._rest = np.append(odd.repeat(self._block), self._rest)
            self._block *= 2

    def interval(self, mean: float) -> list[float] | None:
        """Around the exact `mean`."""
        return of_series(self._means + (mean - self._means.mean()))


def _in_blocks(values: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    whole, rest = np.split(values, [len(values) - len(values) % size])
    return whole.reshape(-1, size).mean(1), rest
