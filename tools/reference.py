"""Writes docs/configuration.md and docs/api.md from the code. `make docs` runs it."""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llm
from llm.config import Config
from llm.inference.conversation import Conversation
from llm.inference.generation import Generation, Request
from llm.training.config import RunConfig
from llm.training.loop import Result

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "`make docs` writes this page from the code."
WORDS = {"integer": "integer", "number": "number", "string": "text", "boolean": "`true`, `false`"}
BOUNDS = {
    "exclusiveMinimum": "above",
    "minimum": "from",
    "maximum": "to",
    "exclusiveMaximum": "below",
}
GUIDES = {
    "data": "data.md",
    "rope": "long-context.md#scalings",
    "model": "models.md",
    "objective": "models.md#objectives",
    "rewards": "post-training.md#rewards",
    "lora": "post-training.md#lora",
    "evaluate": "long-context.md#during-training",
    "mesh": "clusters.md#the-mesh",
}
INTERNAL = "start", "checked"


@functools.cache
def notes_of(cls: type) -> dict[str, str]:
    """The strings that follow its attributes, which Python itself discards."""
    notes = {}
    for base in reversed([each for each in cls.__mro__ if each.__module__.startswith("llm.")]):
        for field, note in itertools.pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            is_note = isinstance(note, ast.Expr) and isinstance(note.value, ast.Constant)
            if isinstance(field, ast.AnnAssign) and is_note:
                notes[field.target.id] = " ".join(note.value.value.split())
    return notes


def sections_in(annotation: Any) -> list[type[Config]]:
    annotation = getattr(annotation, "__value__", annotation)  # of a `type` statement
    if isinstance(annotation, type) and issubclass(annotation, Config):
        return [annotation]
    return [each for part in typing.get_args(annotation) for each in sections_in(part)]


def values_of(schema: dict[str, Any], known: dict[str, Any]) -> str:
    schema = known.get(schema.get("$ref", "").rpartition("/")[2], schema)
    if choices := schema.get("anyOf"):
        return ", ".join(values_of(each, known) for each in choices if each.get("type") != "null")
    if names := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{name}`" for name in names)
    if schema.get("type") == "array":
        return f"list of {values_of(schema.get('items') or schema['prefixItems'][0], known)}"
    bounds = [f"{w} {schema[k]:,.10g}" for k, w in BOUNDS.items() if schema.get(k, 2**31) < 2**31]
    return " ".join([WORDS.get(schema.get("type"), "any"), *bounds])


def table(kinds: list[type[Config]], path: str) -> Iterator[str]:
    """A section's keys, and then the sections inside it. A key names the types that have it."""
    rows, inner = dict[tuple[str, ...], list[str]](), dict[str, list]()
    tags = [kind.model_fields["type"].default for kind in kinds] if len(kinds) > 1 else []
    for kind, tag in itertools.zip_longest(kinds, tags):
        schema = kind.model_json_schema()
        for key, field in kind.model_fields.items():
            own, note = schema["properties"][key], notes_of(kind).get(key, "")
            values = values_of(own, schema.get("$defs", {}))
            default = "required" if field.is_required() else own.get("default")
            if found := sections_in(field.annotation):
                inner[key], anchor = found, (path + key).replace(".", "")
                values = f"[keys](#{anchor})"
                default = default.get("type") if isinstance(default, dict) else default
                default = default[0]["type"] if default and isinstance(default, list) else default
            shown = default if isinstance(default, str) else json.dumps(default)
            unset = default == 0 and note.startswith(("By default", "Training fills"))
            if not (tags and key == "type"):
                row = key, values, "" if default in (None, []) or unset else shown, note
                rows.setdefault(row, []).append(tag)
    if tags:
        yield f"`type` is one of {', '.join(f'`{tag}`' for tag in tags)}.\n"
    yield "| Key | Values | Default | Meaning |\n|---|---|---|---|"
    for (key, *cells), having in rows.items():
        only = f" ({', '.join(having)})" if len(having) < len(tags) else ""
        yield f"| `{key}`{only} | {' | '.join(cells)} |"
    for key, found in inner.items():
        yield f"\n## {path}{key}\n"
        yield from [f"See [the guide]({GUIDES[key]}).\n"] if key in GUIDES else []
        yield from table(found, f"{path}{key}.")


def configuration() -> Iterator[str]:
    yield f"# Configuration\n\nEvery key of a [run file](training.md). {NOTICE}\n"
    yield "A section with a `type` may be given as that alone, as in `objective: sft`. Where one"
    yield "path is enough, it stands for a list or for `{path: ...}`. The"
    yield "[recipe](training.md#the-recipe) replaces some of the optimizer's defaults.\n"
    yield from table([RunConfig], "")


def described(name: str, member: Any) -> str:
    """A heading, the call without its annotations, and the docstring."""
    call = ""
    if inspect.isfunction(member):
        parameters = inspect.signature(member).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        call = f"`{name}{inspect.Signature(plain)}`\n\n"
    return f"### {name}\n\n{call}{inspect.getdoc(member) or ''}".rstrip() + "\n"


def members(cls: type, called: str) -> Iterator[str]:
    for name, member in vars(cls).items():
        public = not name.startswith("_") and name not in INTERNAL
        if public and (inspect.isfunction(member) or isinstance(member, property)):
            yield described(f"{called}.{name}", member)


def attributes(cls: type) -> Iterator[str]:
    names = cls._fields if hasattr(cls, "_fields") else [f.name for f in dataclasses.fields(cls)]
    yield "| Attribute | Meaning |\n|---|---|"
    yield from (f"| `{name}` | {notes_of(cls).get(name, '')} |" for name in names)


def api() -> Iterator[str]:
    yield f"# The library\n\nThe names below are public; other modules may change. {NOTICE}\n"
    yield "A function that reports figures returns what its command prints with `--json`.\n"
    yield "## Functions and errors\n"
    yield from (described(f"llm.{n}", getattr(llm, n)) for n in llm.__all__ if n != "Model")
    yield "## The result of training\n"
    yield from attributes(Result)
    yield "\n## llm.Model\n"
    yield from members(llm.Model, "model")
    yield from members(Conversation, "conversation")
    yield "## Options of generation\n"
    yield from table([Request], "")
    yield "\n## A result of generation\n"
    yield from attributes(Generation)


def pages() -> dict[Path, str]:
    written = {"configuration.md": configuration(), "api.md": api()}
    return {DOCS / name: "\n".join(x) + "\n" for name, x in written.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
