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
