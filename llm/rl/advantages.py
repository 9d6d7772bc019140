"""How much better than expected a reply or a token turned out."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float


def group_relative(rewards: Float[np.ndarray, "prompts group"]) -> np.ndarray:
    gaps = rewards - rewards[:, :1]  # so that equal rewards give exact zeros
    return (gaps - gaps.mean(1, keepdims=True)) / (gaps.std(1, ddof=1, keepdims=True) + 1e-4)


def generalised(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """GAE over one reply's own tokens. After the last, the value is 0."""
    advantages = rewards + gamma * np.append(values[1:], 0) - values
    for n in reversed(range(len(advantages) - 1)):
        advantages[n] += gamma * lam * advantages[n + 1]
    return advantages


def whitened(replies: Sequence[np.ndarray]) -> list[np.ndarray]:
    """To mean 0 and variance 1 over all their tokens."""
    every = np.concatenate(replies)
    mean, spread = every.mean(), np.sqrt(every.var() + 1e-8)
    return [(each - mean) / spread for each in replies]
