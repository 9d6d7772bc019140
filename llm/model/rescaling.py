"""Replaces a model's RoPE scaling with one that is asked for by name."""

from typing import Literal, Self

import pydantic

from llm.config import Config, Count
from llm.errors import UserError
from llm.model.config import ModelConfig
from llm.ops.rope import LongRope, Rope


class Rescaling(Config):
    type: Literal["none", "linear", "pi", "ntk", "dynamic", "yarn", "llama3", "longrope"]
    factor: float | None = pydantic.Field(default=None, ge=1)
    """Relative to the length before any scaling."""
    original_length: Count | None = None
    """That length, if it is not the one that the checkpoint states."""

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
        scaling: dict = {"type": self.type.replace("pi", "linear"), "factor": self.factor}
        stated = rope.scaling and rope.scaling.original_length
        scaling["original_length"] = self.original_length or stated or model.max_length or None
        if self.type == "longrope":
            if not isinstance(own := rope.scaling, LongRope):
                raise UserError("longrope needs a checkpoint that has its lists of factors")
            scaling |= {"short_factor": own.short_factor, "long_factor": own.long_factor}
        return model.replace(position={"theta": rope.theta, "scaling": scaling})


def rescaled(
    model: ModelConfig, rope: str | None, factor: float | None, original_length: int | None
) -> ModelConfig:
    """By the options that every command takes. With none of them, the model's own scaling stays."""
    if rope is None:
        if (factor, original_length) != (None, None):
            raise UserError("a factor or an original length needs a kind of rope, such as yarn")
        return model
    values = {"type": rope.lower(), "factor": factor, "original_length": original_length}
    return Rescaling.parse(values, "rope").apply(model)
