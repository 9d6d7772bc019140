"""L = E + A / N^alpha + B / D^beta, fitted as in Hoffmann et al. (2022)."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

HUBER_DELTA = 1e-3
EXPONENTS = 0.01, 3.0
_STARTS = 8


class Runs(NamedTuple):
    parameters: np.ndarray
    tokens: np.ndarray
    loss: np.ndarray


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def best(self, flops: float, served: float = 0) -> dict[str, float]:
        """The lowest loss that `flops` buy, at 6ND to train and 2N for each token `served`."""

        def tokens(size: float) -> float:
            return (flops - 2 * size * served) / (6 * size)

        def reducible(log_size: float) -> float:
            return np.log(self._replace(E=0).loss(size := np.exp(log_size), tokens(size)))

        limits = 0, np.log(flops / (6 + 2 * served))  # which leaves one token to train on
        found = optimize.minimize_scalar(reducible, bounds=limits, options={"xatol": 1e-9})
        size = float(np.exp(found.x))
        return {"parameters": size, "tokens": tokens(size), "loss": self.loss(size, tokens(size))}


def fit(runs: Runs, start: Law | None = None) -> Law:
    """Minimises the Huber loss of the errors in log loss, from `start` or from a grid."""
    sizes, tokens, losses = np.log(runs)
    # About their means, a coefficient and its exponent are nearly independent.
    centres = np.array([sizes.mean(), tokens.mean()])
    spans = np.stack([sizes, tokens]) - centres[:, None]

    def terms(x: np.ndarray) -> np.ndarray:
        return np.vstack([np.full_like(losses, x[0]), x[1:3, None] - x[3:, None] * spans])

    def errors(x: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(terms(x)) - losses

    def slopes(x: np.ndarray) -> np.ndarray:
        shares = special.softmax(terms(x), axis=0)
        return np.vstack([shares, -shares[1:] * spans]).T

    def with_exponents(exponents: tuple[float, ...]) -> np.ndarray:
        """The rest is then linear."""
        columns = np.exp(terms(np.array([0, 0, 0, *exponents])) - losses).T
        found = optimize.nnls(columns, np.ones_like(losses))[0]
        return np.append(np.log(found.clip(1e-3 * runs.loss.min())), exponents)

    if start:
        starts = [np.append(np.log(start[:3]) - [0, *(start[3:] * centres)], start[3:])]
    else:
        grid = map(with_exponents, itertools.product(np.geomspace(0.05, 2, 12), repeat=2))
        starts = sorted(grid, key=lambda x: abs(errors(x)).sum())[:_STARTS]
    low, high = np.array([[losses.min() - 12, losses.max() + 3]] * 3 + [EXPONENTS] * 2).T
    settings = {"loss": "huber", "f_scale": HUBER_DELTA, "ftol": 1e-12, "xtol": 1e-12, "gtol": None}
    fits = (
        optimize.least_squares(errors, x.clip(low, high), slopes, (low, high), **settings)
        for x in starts
    )
    with np.errstate(all="ignore"):  # runs that say too little make the problem singular
        x = min(fits, key=lambda each: each.cost).x
    return Law(*np.exp(x[:3] + np.append(0, x[3:] * centres)).tolist(), *x[3:].tolist())


def resampled(runs: Runs, law: Law, count: int) -> list[Law]:
    draws = np.random.default_rng(0).integers(len(runs.loss), size=(count, len(runs.loss)))
    return [fit(Runs(*(column[chosen] for column in runs)), law) for chosen in draws]
