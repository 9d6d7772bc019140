"""`ropewalk eval`."""

from typing import Annotated

import typer
from typer import Argument, Option

import llm
from llm.cli import options
from llm.cli.options import DType, Factor, Json, Mesh, Model, OriginalLength, Rope, TextField

app = typer.Typer(help="Measure a model.", **options.STYLE)


@app.command()
def perplexity(
    model: Model,
    files: Annotated[list[str], Argument(metavar="FILE...", help="Files, folders or globs.")],
    length: Annotated[int, Option(help="Tokens in a window.")],
    stride: Annotated[int | None, Option(help="Between windows. By default the length.")] = None,
    max_windows: Annotated[int | None, Option(help="Stop after so many, over all files.")] = None,
    text_field: TextField = "text",
    rope: Rope = None,
    factor: Factor = None,
    original_length: OriginalLength = None,
    dtype: DType = "auto",
    mesh: Mesh = None,
    as_json: Json = False,
) -> None:
    """The loss on some text, in all and by position."""
    from llm import hardware

    if dtype == "auto":  # long rows suit bfloat16 on a CPU too, unlike decoding
        dtype = "bfloat16" if hardware.has_bfloat16() else "float32"
    scaling = {"rope": rope, "factor": factor, "original_length": original_length}
    loaded = llm.load(model, dtype, options.mesh_of(mesh), **scaling)
    f = llm.perplexity(
        loaded, files, length, stride=stride, max_windows=max_windows, text_field=text_field
    )
    if as_json:
        return options.report(f)
    bits = f", {f['bits_per_byte']:.4f} bits per byte" if f["bits_per_byte"] else ""
    lines = [
        f"{'position':>19}    loss",
        *(f"{r['first']:9,}-{r['last']:<9,} {r['loss']:7.4f}" for r in f["by_position"]),
        f"loss {f['loss']:.4f}, perplexity {f['perplexity']:,.2f}{bits}",
        f"{f['tokens']:,} tokens at {f['tokens_per_second']:,.0f} a second, in {f['dtype']}; "
        f"{options.describe_rope(f['rope'])}; trained length {f['trained_length']:,}",
    ]
    options.report("\n".join(lines))
