"""What judges a reply in reinforcement learning."""

import re
from typing import Annotated, Any, Literal

import pydantic

from llm.config import Config, default_type
from llm.data.answers import final_number
from llm.data.dialogues import field_of


class _Reward(Config):
    weight: float = 1.0
    """With 0 it is only logged, as a second opinion on what is trained."""
    name: str | None = pydantic.Field(default=None, pattern=r"^\w+$")
    """In the metrics. By default its type."""

    @property
    def label(self) -> str:
        return self.name or dict(self)["type"]


class Number(_Reward):
    """1 if the reply's final number is the answer's."""

    type: Literal["number"] = "number"
    field: str = "answer"

    def __call__(self, reply: str, row: dict[str, Any]) -> float:
        return float(final_number(reply) == final_number(str(field_of(row, self.field))))


class Exact(_Reward):
    """1 if the reply is the answer, but for the white space around them."""

    type: Literal["exact"] = "exact"
    field: str = "answer"

    def __call__(self, reply: str, row: dict[str, Any]) -> float:
        return float(reply.strip() == str(field_of(row, self.field)).strip())


class Pattern(_Reward):
    """1 if the reply holds the pattern. With a `field`, the last match's group must equal it."""

    type: Literal["pattern"] = "pattern"
    pattern: str
    field: str | None = None

    @pydantic.model_validator(mode="after")
    def _compiles(self) -> Pattern:
        try:
            groups = re.compile(self.pattern).groups
        except re.error as error:
            raise ValueError(f"pattern is not a regular expression: {error}") from None
        if self.field and groups != 1:
            raise ValueError("with a field, the pattern needs one (group) to compare with it")
        return self

    def __call__(self, reply: str, row: dict[str, Any]) -> float:
        found = re.findall(self.pattern, reply, re.DOTALL)
        return (
            Exact(field=self.field)(found[-1], row) if found and self.field else float(bool(found))
        )


class Python(_Reward):
    """The user's own `function(reply, row)`."""

    type: Literal["python"] = "python"
    function: str = pydantic.Field(pattern=r"^.+:\w+$")
    """As `file.py:name` or `package.module:name`."""


class Learned(_Reward):
    """A reward model's score."""

    type: Literal["model"] = "model"
    path: str = pydantic.Field(min_length=1)


Reward = Annotated[
    Number | Exact | Pattern | Python | Learned,
    pydantic.Field(discriminator="type"),
    default_type("number"),
]
