"""Loss, accuracy and bits per byte on held-out batches."""

import collections
import functools
import math

import grain
import jax

from llm.cluster import hosts
from llm.data.batches import prefetched
from llm.data.tokenizer import Tokenizer
from llm.objectives.supervised import LanguageModel
from llm.tokens import Batch
from llm.training.feeding import Share, to_devices
from llm.training.step import State, Trainer


class Validator:
    def __init__(
        self, trainer: Trainer, batches: grain.MapDataset[Batch], share: Share, tokenizer: Tokenizer
    ) -> None:
        self._evaluate = jax.jit(trainer.evaluate, compiler_options=trainer.compiler_options)
        self._batches, self._share, self._tokenizer = batches, share, tokenizer
        self._objective = trainer.objective

    def __call__(self, state: State) -> dict[str, float]:
        totals, weight = dict.fromkeys(self._objective.validated, 0.0), 0.0
        batches = prefetched(self._batches)
        for _ in range(len(self._batches)):
            with hosts.watched("validating", hosts.SLOW):
                batch = to_devices(next(batches), self._share)
                sums = jax.device_get(self._evaluate(state.params, batch, state.frozen))
            totals = {name: total + float(sums.metrics[name]) for name, total in totals.items()}
            weight += float(sums.weight)
        metrics = {f"valid_{name}": total / weight for name, total in totals.items() if weight}
        if isinstance(self._objective, LanguageModel) and self._bytes:
            metrics["valid_bits_per_byte"] = totals["loss"] / math.log(2) / self._bytes
        return metrics

    @functools.cached_property
    def _bytes(self) -> int:
        """The UTF-8 size of the text that the scored tokens spell."""
        sizes = dict.fromkeys(map(str, self._share.rows), 0)
        for batch in prefetched(self._batches):
            for row, targets, weights in zip(sizes, batch.targets, batch.weights, strict=True):
                sizes[row] += len(self._tokenizer.decode(targets[weights > 0].tolist()).encode())
        return sum(collections.ChainMap(*hosts.gather(sizes)).values())  # a row may be in several
