"""A model's size, and the arithmetic that training it needs."""

import math

import jax

from llm.model.config import ModelConfig
from llm.model.transformer import layout_of
from llm.model.weights import flatten
from llm.tokens import Batch


def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(layout_of(config)))


def training_flops(config: ModelConfig, batch: Batch) -> float:
    """For one batch. Only the chosen experts count, and causal attention is half of the square."""
    own, other = batch.tokens.ids.size, batch.source.ids.size if batch.source else 0
    outputs = len(config.labels) or config.vocab_size
    products = float(batch.targets.size * outputs * config.width)
    for name, weight in flatten(layout_of(config)).items():
        if weight.kind == "matrix":
            of_source = name.startswith("encoder") or ".cross.key" in name or ".cross.value" in name
            tokens: float = other if other and of_source else own
            if config.experts and "E" in weight.dimensions:
                tokens *= config.experts.active / config.experts.count
            products += tokens * math.prod(weight.shape)
    own_pairs = own * own * (1 if config.type == "encoder" else 0.5) + own * other
    pairs = (config.layers * own_pairs + config.encoder_layers * other**2) / len(batch.targets)
    return 6 * (products + 2 * pairs * config.heads * config.head_size)
