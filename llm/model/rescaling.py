"""Replaces a model's RoPE scaling with one that is asked for by name."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic

from llm.config import Config, Count
from llm.errors import UserError
from llm.files import local_path, read_json_object
from llm.model.config import ModelConfig
from llm.ops.rope import Llama3, LongRope, Rope, Yarn

type Wish = str | Mapping[str, Any] | Rescaling
"""A kind of scaling, its settings, or a file of them."""


class Rescaling(Config):
    type: Literal["none", "linear", "pi", "ntk", "dynamic", "yarn", "llama3", "longrope"]
    factor: float | None = pydantic.Field(default=None, ge=1)
    """Relative to the length before any scaling."""
    original_length: Count | None = None
    """That length, if it is not the one that the checkpoint states."""

    # Each scaling checks the settings that it takes, and refuses the others.
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    short_factor: tuple[float, ...] | None = None
    long_factor: tuple[float, ...] | None = None

    @pydantic.model_validator(mode="after")
    def _has_factor(self) -> Self:
        if self.type != "none" and self.factor is None:
            raise ValueError(f"{self.type} needs a factor")
        return self

    def apply(self, model: ModelConfig) -> ModelConfig:
        if not isinstance(rope := model.position, Rope):
            raise UserError(f"this model has no RoPE to scale; its positions are {rope.type}")
        if self.type == "none":
            return model.replace(position=Rope(theta=rope.theta))
        scaling: dict = {"original_length": unscaled_length(model) or None}
        if self.type == "longrope" and not (self.short_factor and self.long_factor):
            if not isinstance(own := rope.scaling, LongRope):
                raise UserError(
                    "longrope needs lists of factors, which this checkpoint lacks; "
                    "`ropewalk eval search` finds some"
                )
            scaling |= {"short_factor": own.short_factor, "long_factor": own.long_factor}
            scaling["attention_factor"] = (
                own.attention_factor if own.factor == self.factor else None
            )
        scaling |= self.model_dump(exclude_none=True) | {"type": self.type.replace("pi", "linear")}
        return model.replace(position={"theta": rope.theta, "scaling": scaling})


def is_kind(rope: Wish) -> bool:
    return isinstance(rope, str) and not rope.lower().endswith((".json", ".yaml", ".yml"))


def unscaled_length(model: ModelConfig) -> int:
    scaling = model.position.scaling if isinstance(model.position, Rope) else None
    return (scaling and scaling.original_length) or model.max_length


def as_published(model: ModelConfig) -> ModelConfig:
    """With the length that its scaling reaches, from which some libraries work out the factor."""
    scaling = model.position.scaling if isinstance(model.position, Rope) else None
    if not isinstance(scaling, Yarn | Llama3 | LongRope):
        return model
    return model.replace(max_length=round(scaling.factor * scaling.original_length))


def rescaled(
    model: ModelConfig, rope: Wish | None, factor: float | None, original_length: int | None
) -> ModelConfig:
    """By the options that every command takes. With none of them, the model's own scaling stays."""
    given = {"factor": factor, "original_length": original_length}
    given = {name: value for name, value in given.items() if value is not None}
    if rope is None:
        if given:
            raise UserError("a factor or an original length needs a kind of rope, such as yarn")
        return model
    if isinstance(rope, str) and rope.lower().endswith(".json") and local_path(rope).is_file():
        rope = Rescaling.parse(read_json_object(local_path(rope)), rope)  # YAML refuses its tabs
    elif isinstance(rope, str):
        rope = {"type": rope.lower()} if is_kind(rope) else Rescaling.load(rope)
    return Rescaling.parse(dict(rope) | given, "rope").apply(model)
