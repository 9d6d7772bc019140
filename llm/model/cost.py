"""A model's size, and the arithmetic that training it needs."""

import functools
import math

import jax

from llm.model.config import ModelConfig
from llm.model.transformer import layout_of
from llm.model.weights import Weight, flatten
from llm.tokens import RowShape


@functools.cache
def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(layout_of(config)))


@functools.cache
def active_parameter_count(config: ModelConfig) -> int:
    """Without the experts that a token does not choose."""
    return sum(_active(config, weight) for weight in jax.tree.leaves(layout_of(config)))


def cache_bytes(config: ModelConfig, value_bytes: float = 2) -> int:
    """Of the KV cache, for one token."""
    return round(2 * config.layers * config.kv_heads * config.head_size * value_bytes)


@functools.cache
def training_flops(config: ModelConfig, row: RowShape, frozen: bool = False) -> float:
    """For one row. Only the chosen experts count, and `frozen` weights need no gradient."""
    products = row.targets * config.outputs * config.width
    for name, weight in flatten(layout_of(config)).items():
        if weight.kind == "matrix":
            of_source = name.startswith("encoder") or ".cross.key" in name or ".cross.value" in name
            products += ((of_source and row.source) or row.length) * _active(config, weight)
    return (4 if frozen else 6) * products + attention_flops(config, row)


def attention_flops(config: ModelConfig, row: RowShape) -> float:
    """For training on one row. Causal attention is half of the square, or of a window's band."""

    def pairs(length: int, layers: int, causal: bool) -> float:
        band = min(config.window or length, length)
        whole = sum(layer < layers for layer in config.global_layers)
        square = whole * length**2 + (layers - whole) * band * (2 * length - band)
        return square / (2 if causal else 1)

    own = pairs(row.length, config.layers, config.type != "encoder")
    other = (
        pairs(row.source, config.encoder_layers, False) + config.layers * row.length * row.source
    )
    return 12 * (own + other) * config.heads * config.head_size


def _active(config: ModelConfig, weight: Weight) -> int:
    size = math.prod(weight.shape)
    if config.experts and "E" in weight.dimensions:
        return size // config.experts.count * config.experts.active
    return size
