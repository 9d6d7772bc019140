"""Loss, accuracy and bits per byte on held-out batches."""

import collections
import functools
import math

import grain
import jax

from llm import hardware
from llm.cluster import hosts
from llm.data.batches import prefetched
from llm.data.tokenizer import Tokenizer
from llm.model.weights import Params
from llm.tokens import Batch
from llm.training.feeding import Share, to_devices
from llm.training.step import Trainer


class Validator:
    def __init__(
        self, trainer: Trainer, batches: grain.MapDataset[Batch], share: Share, tokenizer: Tokenizer
    ) -> None:
        self._evaluate = jax.jit(trainer.evaluate, compiler_options=hardware.compiler_options())
        self._batches, self._share, self._tokenizer = batches, share, tokenizer
        self._predicts_all = trainer.model.config.type == "decoder"

    def __call__(self, params: Params) -> dict[str, float]:
        nats = correct = weight = 0.0
        batches = prefetched(self._batches)
        for _ in range(len(self._batches)):
            with hosts.watched("validating", hosts.SLOW):
                sums = jax.device_get(
                    self._evaluate(params, to_devices(next(batches), self._share))
                )
            nats += float(sums.metrics["loss"])
            correct += float(sums.metrics["accuracy"])
            weight += float(sums.weight)
        metrics = (
            {"valid_loss": nats / weight, "valid_accuracy": correct / weight} if weight else {}
        )
        if self._predicts_all and self._bytes:
            metrics["valid_bits_per_byte"] = nats / math.log(2) / self._bytes
        return metrics

    @functools.cached_property
    def _bytes(self) -> int:
        """The UTF-8 size of the text that the scored tokens spell."""
        sizes = dict.fromkeys(map(str, self._share.rows), 0)
        for batch in prefetched(self._batches):
            for row, targets, weights in zip(sizes, batch.targets, batch.weights, strict=True):
                sizes[row] += len(self._tokenizer.decode(targets[weights > 0].tolist()).encode())
        return sum(collections.ChainMap(*hosts.gather(sizes)).values())  # a row may be in several
