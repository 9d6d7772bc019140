"""Low-rank adapters. `Linear` adds the product of `lora_a` and `lora_b` wherever it finds them."""

import math
from typing import Literal

import pydantic
from flax.traverse_util import flatten_dict, unflatten_dict

from llm.config import Config
from llm.errors import UserError
from llm.model.config import ModelConfig
from llm.model.quantization import Kind, quantized_layout
from llm.model.transformer import layout_of
from llm.model.weights import Layout, Params, Weight

Target = Literal["query", "key", "value", "output", "gate", "up", "down"]


class Lora(Config):
    rank: int = pydantic.Field(default=16, gt=0, le=4096)
    alpha: pydantic.PositiveFloat = 32.0
    """The product is multiplied by alpha / rank."""
    targets: tuple[Target, ...] = pydantic.Field(default=Target.__args__, min_length=1)  # type: ignore[attr-defined]
    """The matrices of each layer that get an adapter. Routed experts get none."""
    quantize: Kind | None = None
    """Keeps the frozen weights in so many bits."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Adapter(Lora):
    """With what a run has settled, and its checkpoints record."""

    base: str
    dtype: Literal["float32", "bfloat16"]
    """Of the frozen weights."""
    heads: tuple[str, ...] = ()
    """New parts of the model, which are trained whole."""

    def frozen_layout(self, model: ModelConfig) -> Layout:
        kept = {name: part for name, part in layout_of(model).items() if name not in self.heads}
        return quantized_layout(kept, self.quantize)

    def trained_layout(self, model: ModelConfig) -> Layout:
        """An adapter's two matrices lie beside its kernel."""
        found, layout = {}, layout_of(model)
        for (*path, _), weight in flatten_dict(layout).items():
            if (
                weight.kind == "matrix"
                and path[-1] in self.targets
                and "E" not in weight.dimensions
            ):
                count = len(weight.inputs)
                inputs, outputs = weight.shape[:count], weight.shape[count:]
                std = (3 * math.prod(inputs)) ** -0.5  # the variance that PEFT starts with
                found[*path, "lora_a"] = Weight(
                    "matrix", f"{weight.inputs}R", (*inputs, self.rank), weight.inputs, std
                )
                found[*path, "lora_b"] = Weight(
                    "matrix", f"R{weight.dimensions[count:]}", (self.rank, *outputs), "R", 0.0
                )
        if not found:
            raise UserError(f"lora.targets: this model has no dense {' or '.join(self.targets)}")
        return unflatten_dict(found) | {name: layout[name] for name in self.heads}

    def scaled(self, trained: Params) -> Params:
        """As `Linear` reads them."""
        flat = flatten_dict(trained).items()
        return unflatten_dict({k: x * self.scale if k[-1] == "lora_b" else x for k, x in flat})


def joined(frozen: Params | None, trained: Params) -> Params:
    return unflatten_dict(flatten_dict(frozen) | flatten_dict(trained)) if frozen else trained
