"""`ropewalk inspect`."""

import json
from typing import Annotated, Any

from typer import Option

import llm
from llm.cli.options import DType, Json, Model, as_table, report

_SHOWN_HEADS = 8


def inspect(
    model: Model,
    text: Annotated[str | None, Option(help="To show the tokens of, and to run on.")] = None,
    target: Annotated[str | None, Option(help="An encoder-decoder's; by default its own.")] = None,
    output: Annotated[
        str | None, Option(metavar="DIR", help="For attention maps and hidden states.")
    ] = None,
    layer: Annotated[list[int] | None, Option(help="Draw each head of these only.")] = None,
    experts: Annotated[bool, Option("--experts", help="Their load on the text.")] = False,
    induction: Annotated[bool, Option("--induction", help="Score heads that copy.")] = False,
    dtype: DType = "float32",
    as_json: Json = False,
) -> None:
    """Show a model's shapes, a text's tokens, and what happens inside."""
    wishes = {"output": output, "layers": layer, "experts": experts, "induction": induction}
    f = llm.inspect(model, text, target=target, dtype=dtype, **wishes)
    if as_json:
        return report(f)
    parts = [show(f[key]) for key, show in _PARTS.items() if key in f] or [_summary(f)]
    report("\n\n".join(parts + [f"arrays and pictures are in {output}"] * bool(output)))


def _summary(f: dict[str, Any]) -> str:
    from llm.config import leaves  # slow to import

    settings = ", ".join(f"{key} {value}" for key, value in leaves(f["model"]) if value)
    rows = [["array", "shape", "count", "parameters"]] + [
        [a["name"], " x ".join(map(str, a["shape"])), str(a["count"]), f"{a['parameters']:,}"]
        for a in f["arrays"]
    ]
    total = f"{f['parameters']:,} parameters, {f['active_parameters']:,} active"
    return f"{settings}\n\n{as_table(rows)}\n{total}"


def _tokens(f: dict[str, Any]) -> str:
    spelt = "|".join(json.dumps(token, ensure_ascii=False)[1:-1] for token in f["tokens"])
    return (
        f"{spelt}\n{len(f['ids']):,} tokens: {f['tokens_per_character']:.2f} a character, "
        f"{f['bytes_per_token']:.2f} bytes each"
    )


def _load(layers: list[list[float]]) -> str:
    rows = [
        [str(n), f"{max(load):.2f}", str(load.index(max(load))), str(load.count(0))]
        for n, load in enumerate(layers)
    ]
    return as_table([["layer with experts", "highest load", "of expert", "unused"], *rows])


def _induction(layers: list[list[float]]) -> str:
    heads = [(score, n, h) for n, layer in enumerate(layers) for h, score in enumerate(layer)]
    rows = [[str(n), str(h), f"{score:.3f}"] for score, n, h in sorted(heads)[::-1][:_SHOWN_HEADS]]
    return as_table([["layer", "head", "induction score"], *rows])


_PARTS: dict[str, Any] = {"text": _tokens, "expert_load": _load, "induction": _induction}
