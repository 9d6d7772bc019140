"""Arguments that several commands take, and how results are printed."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from llm.cluster import hosts

STYLE: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}
ANY_MODEL = "A run folder, a checkpoint, a Hugging Face folder or a Hub name."

Model = Annotated[str, Argument(metavar="MODEL", help=ANY_MODEL)]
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
        help="In place of its own: none, linear (pi), ntk, dynamic, yarn, llama3, longrope.",
    ),
]
Factor = Annotated[float | None, Option(help="Relative to the length before any scaling.")]
OriginalLength = Annotated[int | None, Option(help="That length, in place of the model's.")]


def mesh_of(options: list[str] | None) -> Any:
    from llm.sharding import MeshConfig

    return MeshConfig.overridden({}, options, "--mesh") if options else None


def report(result: object) -> None:
    """Once for a job of several processes. Figures are printed as JSON."""
    if hosts.is_first():
        print(json.dumps(result) if isinstance(result, dict) else result)


def describe_rope(rope: dict[str, Any] | None) -> str:
    if not rope:
        return "no RoPE"
    if not (scaling := rope["scaling"]):
        return "RoPE without scaling"
    original = f" from {scaling['original_length']:,}" if scaling["original_length"] else ""
    return f"RoPE {scaling['type']} x{scaling['factor']:g}{original}"
