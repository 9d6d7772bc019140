"""Arguments that several commands take, and how results are printed."""

import contextlib
import functools
import inspect
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from typer import Argument, Exit, Option

import llm
from llm.cluster import hosts
from llm.errors import Interrupted

log = logging.getLogger(__name__)

STYLE: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}
ANY_MODEL = "A run folder, a checkpoint, a Hugging Face folder or a Hub name."

Model = Annotated[str, Argument(metavar="MODEL", help=ANY_MODEL)]
RunFile = Annotated[str, Argument(metavar="CONFIG", help="A run file in YAML.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=2000.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
DType = Annotated[str, Option(help="auto, float32 or bfloat16.")]
TextField = Annotated[str, Option(help="The key or column that holds the text.")]
Mesh = Annotated[
    list[str] | None, Option(metavar="AXIS=SIZE", help="Such as tensor=4. Repeat it for more.")
]
Rope = Annotated[
    str | None,
    Option(
        metavar="KIND",
        help="In place of its own: none, linear (pi), ntk, dynamic, yarn, llama3, longrope; "
        "or a file of settings.",
    ),
]
Factor = Annotated[float | None, Option(help="Relative to the length before any scaling.")]
OriginalLength = Annotated[int | None, Option(help="That length, in place of the model's.")]


Quantize = Annotated[str | None, Option(help="Weights in int8 or int4.")]


class Loading(NamedTuple):
    """The options of every command that loads a model."""

    dtype: DType = "auto"
    quantize: Quantize = None
    quantize_cache: Annotated[str | None, Option(help="Keys and values in int8 or int4.")] = None
    mesh: Mesh = None

    def __call__(self, source: str, **scaling: Any) -> Any:
        from llm.sharding import MeshConfig

        mesh = MeshConfig.overridden({}, self.mesh, "--mesh") if self.mesh else None
        return llm.load(source, **self._asdict() | {"mesh": mesh}, **scaling)


class Scaling(NamedTuple):
    rope: Rope = None
    factor: Factor = None
    original_length: OriginalLength = None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of a parameter that is a `NamedTuple`, in its place."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if hasattr(p.annotation, "_fields")}

    @functools.wraps(command)
    def call(**given: Any) -> None:
        made = {name: group(*map(given.pop, group._fields)) for name, group in groups.items()}
        command(**given, **made)

    parts = (
        inspect.signature(groups[n]).parameters.values() if n in groups else [own[n]] for n in own
    )
    fields = [each.replace(kind=each.KEYWORD_ONLY) for part in parts for each in part]
    call.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in fields}
    return call


def report(result: object) -> None:
    """Once for a job of several processes. Figures are printed as JSON."""
    if hosts.is_first():
        print(json.dumps(result) if isinstance(result, dict) else result)


@contextlib.contextmanager
def ending_at_a_signal() -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        log.info("%s", stop)
        raise Exit(128 + stop.signal) from None


def listed(values: Sequence[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",")]


def as_table(rows: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others, strict=True)])
        for row in rows
    )


def describe_rope(rope: dict[str, Any] | None) -> str:
    if not rope:
        return "no RoPE"
    if not (scaling := rope["scaling"]):
        return "RoPE without scaling"
    original = f" from {scaling['original_length']:,}" if scaling["original_length"] else ""
    return f"RoPE {scaling['type']} x{scaling['factor']:g}{original}"
