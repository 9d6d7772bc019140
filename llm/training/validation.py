"""Loss, accuracy and bits per byte on held-out batches."""

import functools
import math

import grain
import jax

from llm import hardware
from llm.data.batches import prefetched
from llm.data.tokenizer import Tokenizer
from llm.model.weights import Params
from llm.tokens import Batch
from llm.training.step import Trainer, to_devices


class Validator:
    def __init__(
        self, trainer: Trainer, batches: grain.MapDataset[Batch], tokenizer: Tokenizer
    ) -> None:
        self._evaluate = jax.jit(trainer.evaluate, compiler_options=hardware.compiler_options())
        self._batches, self._tokenizer = batches, tokenizer
        self._predicts_all = trainer.model.config.type == "decoder"

    def __call__(self, params: Params) -> dict[str, float]:
        nats = correct = weight = 0.0
        for batch in prefetched(self._batches):
            sums = self._evaluate(params, to_devices(batch))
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
        scored = (batch.targets[batch.weights > 0].tolist() for batch in prefetched(self._batches))
        return sum(len(self._tokenizer.decode(ids).encode()) for ids in scored)
