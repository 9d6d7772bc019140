"""The base of every config class, and the reading of YAML files with `key=value` overrides."""

import datetime
import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Self

import pydantic
import yaml
from pydantic_core import ErrorDetails, PydanticCustomError

from llm.errors import UserError
from llm.files import local_path

MAX_FILE_BYTES = 4 << 20
MAX_DEPTH = 64
MAX_VALUES = 200_000  # after YAML's aliases are expanded

type Key = tuple[str | int, ...]
Count = Annotated[int, pydantic.Field(gt=0, lt=2**31)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


class Config(pydantic.BaseModel):
    """Frozen, hashable settings that refuse unknown keys."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _name_unknown_key(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        for key in values:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1)
                hint = (
                    f"did you mean {close[0]}?" if close else f"use {', '.join(cls.model_fields)}"
                )
                context = {"key": key, "hint": hint}
                raise PydanticCustomError("unknown_key", "unknown key; {hint}", context)
        return values

    @classmethod
    def parse(cls, values: Any, source: str = "", places: Mapping[Key, str] = {}) -> Self:
        """Validate `values`. Errors name `source`, or the entry of `places` for the faulty key."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems = error.errors()
            # A list whose only item is refused is also reported as too short.
            problems = [p for p in problems if p["type"] != "too_short"] or problems
            lines = [_describe(problem, values, source, places) for problem in problems[:10]]
            raise UserError("\n".join(lines)) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Self:
        file = local_path(path)
        if not file.is_file():
            hint = "; `ropewalk examples` copies the example files here"
            raise UserError(f"{path}: no such file{hint * (file.parent.name == 'configs')}")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path}: a config file may hold at most {MAX_FILE_BYTES >> 20} MiB")
        values, lines = _read_yaml(file.read_bytes(), str(path))
        if not isinstance(values, dict):
            raise UserError(f"{path}: expected lines of the form `key: value`")
        places = {key: f"{path}:{line}" for key, line in lines.items()}
        return cls.overridden(values, overrides, str(path), places)

    @classmethod
    def overridden(
        cls, values: Any, overrides: Iterable[str], source: str, places: Mapping[Key, str] = {}
    ) -> Self:
        for override in overrides:
            name, equals, text = override.partition("=")
            if not (name and equals):
                raise UserError(f"{override!r}: an override has the form key=value, as in seed=1")
            key = tuple(name.split("."))
            value = _read_yaml(text, override)[0]
            if " #" in text and text.lstrip()[0] not in "'\"[{":  # part of a name, and no comment
                value = text.strip()
            values = _with_value(values, key, value, override)
            places = {k: place for k, place in places.items() if k[: len(key)] != key}
            places |= {key[:n]: places.get(key[:n], override) for n in range(1, len(key) + 1)}
        return cls.parse(values, source, places)

    def replace(self, **changes: Any) -> Self:
        return self.parse(dict(self) | changes)


class _Extended(dict[str, Any]):
    """A text that an override has added keys to. It is kept as `type`, which it most often is."""


def path_alone(value: Any) -> Any:
    """Expands a section that is given by its path alone."""
    if isinstance(value, _Extended):
        return {"path" if key == "type" else key: each for key, each in value.items()}
    return {"path": value} if isinstance(value, str) else value


def default_type(tag: str) -> pydantic.BeforeValidator:
    """Annotates a tagged union whose `type` key may be left out, or given alone."""

    def fill(value: Any) -> Any:
        if isinstance(value, str):
            return {"type": value}
        return {"type": tag, **value} if isinstance(value, Mapping) else value

    return pydantic.BeforeValidator(fill)


def leaves(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of a dumped config that are set, by their dotted paths."""
    for name, value in values.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


class _Loader(yaml.SafeLoader):
    """A number stays text if Python spells it otherwise: `0000500` and `1.10` may be names.

    A key that takes a number reads the text as one.
    """

    def number(self, node: Any) -> Any:
        number = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        return number if str(number) == node.value else node.value


for _kind in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.number)


def _read_yaml(text: str | bytes, source: str) -> tuple[Any, dict[Key, int]]:
    """The document, and the line of each key. A repeated key would silently win, so is refused."""
    lines: dict[Key, int] = {}

    def visit(node: yaml.Node | None, parent: Key) -> None:
        if isinstance(node, yaml.MappingNode):
            children = [(str(name.value), name, child) for name, child in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(index, child, child) for index, child in enumerate(node.value)]  # type: ignore[misc]
        else:
            return
        for name, start, child in children:
            key, line = (*parent, name), start.start_mark.line + 1
            if key in lines:
                raise UserError(f"{source}:{line}: {name} is already set on line {lines[key]}")
            if len(lines) == MAX_VALUES:
                raise UserError(f"{source}: a config may hold at most {MAX_VALUES:,} values")
            if len(key) > MAX_DEPTH:
                raise RecursionError
            lines[key] = line
            visit(child, key)

    try:
        visit(yaml.compose(text, yaml.SafeLoader), ())
        return yaml.load(text, _Loader), lines
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{source}: not YAML in UTF-8: {error}") from None
    except UserError:
        raise
    except ValueError as error:  # an impossible date
        raise UserError(
            f"{source}: {error}; put quotes around text that looks like a date"
        ) from None
    except RecursionError:
        raise UserError(f"{source}: nested too deeply; the limit is {MAX_DEPTH} levels") from None


def _with_value(values: Any, key: tuple[str, ...], value: Any, override: str) -> Any:
    if not key:
        return value
    if isinstance(values, str):
        values = _Extended(type=values)
    if not isinstance(values, dict | None):
        raise UserError(f"{override}: {values!r} has no key {key[0]}; replace the whole value")
    values = values or {}
    changed = values | {key[0]: _with_value(values.get(key[0]), key[1:], value, override)}
    return changed if key[0] == "type" else type(values)(changed)


def _describe(problem: ErrorDetails, values: Any, source: str, places: Mapping[Key, str]) -> str:
    steps = list(problem["loc"])
    if problem["type"] == "unknown_key":
        steps.append(problem["ctx"]["key"])
    # Pydantic's path also names the members of unions, which the user did not write.
    key: Key = ()
    for step in steps:
        if (isinstance(values, Mapping) and step in values) or (
            isinstance(values, list) and isinstance(step, int)
        ):
            key, values = (*key, step), values[step]  # type: ignore[index]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        key, message = (*key, steps[-1]), "this key is required"
    elif problem["type"] == "string_type" and isinstance(problem["input"], bool | datetime.date):
        message = f"YAML reads this as {problem['input']}; put quotes around it"
    elif problem["type"] in ("model_type", "model_attributes_type"):
        message = "expected keys and values, as in {key: value}"
    elif problem["type"] not in ("unknown_key", "value_error", "union_tag_invalid", "too_short"):
        if isinstance(refused := problem["input"], _Extended):
            message = f"{refused['type']!r} has no keys; replace the whole value"
        else:
            message += f", not {refused!r:.80}"
    place = next((places[key[:n]] for n in range(len(key), 0, -1) if key[:n] in places), source)
    return ": ".join(filter(None, [place, ".".join(map(str, key)), message]))
