"""`ropewalk eval`."""

import json
import sys
from typing import Annotated, Any, NamedTuple

import typer
from typer import Argument, Option

import llm
from llm.cli.options import (
    STYLE,
    Json,
    Loading,
    Model,
    OriginalLength,
    Scaling,
    TextField,
    as_table,
    describe_rope,
    grouped,
    listed,
    report,
)
from llm.errors import UserError

app = typer.Typer(help="Measure a model.", **STYLE)

_SEVERAL = "Repeat it, or separate by commas."
Lengths = Annotated[
    list[str] | None, Option("--length", "--lengths", metavar="N", help=f"Tokens. {_SEVERAL}")
]
Tasks = Annotated[list[str] | None, Option("--task", "--tasks", help=_SEVERAL)]


class Prompts(NamedTuple):
    depths: Annotated[int, Option(help="How many, spread from the start to the end.")] = 5
    samples: Annotated[int, Option(help="Prompts for each depth.")] = 4
    haystack: Annotated[
        list[str] | None, Option(metavar="FILE", help="Prose to hide needles in.")
    ] = None
    qa: Annotated[
        list[str] | None, Option(metavar="FILE", help="Records with question, answer and context.")
    ] = None
    chat: Annotated[bool | None, Option(help="By default, if the model has a template.")] = None
    seed: int = 0
    text_field: TextField = "text"

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


@app.command()
@grouped
def perplexity(
    model: Model,
    files: Annotated[list[str], Argument(metavar="FILE...", help="Files, folders or globs.")],
    length: Annotated[int, Option(help="Tokens in a window.")],
    stride: Annotated[int | None, Option(help="Between windows. By default the length.")] = None,
    max_windows: Annotated[int | None, Option(help="Stop after so many, over all files.")] = None,
    text_field: TextField = "text",
    scaling: Scaling = Scaling(),
    load: Loading = Loading(),
    as_json: Json = False,
) -> None:
    """The loss on some text, in all and by position."""
    loaded = load(model, **scaling._asdict())
    f = llm.perplexity(
        loaded, files, length, stride=stride, max_windows=max_windows, text_field=text_field
    )
    if as_json:
        return report(f)
    bits = f", {f['bits_per_byte']:.4f} bits per byte" if f["bits_per_byte"] else ""
    doubt = " ({:.4f} to {:.4f})".format(*f["interval"]) if f["interval"] else ""
    lines = [
        f"{'position':>19}    loss",
        *(f"{r['first']:9,}-{r['last']:<9,} {r['loss']:7.4f}" for r in f["by_position"]),
        f"loss {f['loss']:.4f}{doubt}, perplexity {f['perplexity']:,.2f}{bits}",
        f"{f['tokens']:,} tokens at {f['tokens_per_second']:,.0f} a second, {_in_force(f)}",
    ]
    report("\n".join(lines))


def _add_retrieval(name: str, description: str) -> None:
    @app.command(name, help=description)
    @grouped
    def command(
        model: Model,
        lengths: Lengths = None,
        tasks: Annotated[
            list[str] | None,
            Option(
                "--task", "--tasks", help=f"In place of all. {_SEVERAL}", hidden=name != "ruler"
            ),
        ] = None,
        prompts: Prompts = Prompts(),
        scaling: Scaling = Scaling(),
        load: Loading = Loading(),
        as_json: Json = False,
    ) -> None:
        loaded = load(model, **scaling._asdict())
        f = llm.retrieval(loaded, listed(tasks) or name, listed(lengths), **prompts.settings)
        report(f if as_json else _retrieval_table(f))


_add_retrieval("passkey", "Finding a number in repeated sentences, by length and depth.")
_add_retrieval("needle", "Finding a fact in prose, by length and depth.")
_add_retrieval("key-value", "Lost in the middle: finding a key's value, by its position.")
_add_retrieval("ruler", "Tasks in the style of RULER, and the effective context length.")


@app.command()
@grouped
def sweep(
    model: Model,
    output: Annotated[str, Option(help="The report's folder. A sweep resumes in it.")] = "sweep",
    text: Annotated[
        list[str] | None, Option(metavar="FILE", help="Long documents to score.")
    ] = None,
    tasks: Tasks = None,
    lengths: Lengths = None,
    ropes: Annotated[list[str] | None, Option("--rope", metavar="KIND", help=_SEVERAL)] = None,
    factors: Annotated[
        list[str] | None, Option("--factor", "--factors", metavar="F", help=_SEVERAL)
    ] = None,
    original_length: OriginalLength = None,
    max_windows: Annotated[int, Option(help="Of the longest length, for perplexity.")] = 4,
    prompts: Prompts = Prompts(),
    load: Loading = Loading(),
    as_json: Json = False,
) -> None:
    """Try scalings, factors, lengths and tasks, recommend one, and write a report."""
    grid = {"tasks": tasks, "lengths": lengths, "ropes": ropes, "factors": factors}
    settings = prompts.settings | {name: listed(values) for name, values in grid.items()}
    settings |= {"text": text or (), "max_windows": max_windows, "original_length": original_length}
    f = llm.sweep(load(model), output, name=model, **settings)
    if as_json:
        return report(f)
    longest = f"at {f['results'][-1]['length']:,}"
    rows = [["scaling", f"loss {longest}", f"retrieval {longest}", "holds up to"]]
    for row in f["scalings"]:
        cells = (row["loss"], ".4f"), (row["score"], ".0%"), (row["usable_length"], ",")
        rows.append([row["scaling"], *("-" if x is None else format(x, spec) for x, spec in cells)])
    advice = f["recommendation"]
    report(
        "\n".join(
            [
                as_table(rows),
                "",
                advice["reason"],
                *_config_lines(advice),
                f"report: {output}/report.html",
            ]
        )
    )


@app.command()
@grouped
def search(
    model: Model,
    text: Annotated[list[str], Option(metavar="FILE", help="Long documents to tune on.")],
    held_out: Annotated[list[str], Option(metavar="FILE", help="Others, to report on.")],
    length: Annotated[int, Option(help="The length to tune for.")],
    rope: Annotated[str, Option(metavar="KIND", help="The scaling to tune.")] = "yarn",
    output: Annotated[str, Option(help="The file to write, which --rope takes.")] = "rope.json",
    trials: Annotated[int, Option(help="The most settings to score.")] = 40,
    max_windows: Annotated[int, Option(help="Of each text.")] = 2,
    original_length: OriginalLength = None,
    text_field: TextField = "text",
    load: Loading = Loading(),
    as_json: Json = False,
) -> None:
    """Tune a scaling's settings for one length."""
    settings = {"rope": rope, "trials": trials, "max_windows": max_windows, "output": output}
    settings |= {"original_length": original_length, "text_field": text_field}
    f = llm.search(load(model), text, held_out, length, **settings)
    change = "loss {before:.4f} to {after:.4f}".format_map
    gain = f["held_out"]["gain_interval"]
    lines = [
        f"tuning text: {change(f['tuning'])}, in {f['trials']} trials",
        f"held-out text: {change(f['held_out'])}"
        + (" (a gain of {:.4f} to {:.4f})".format(*gain) if gain else ""),
    ]
    report(f if as_json else "\n".join([*lines, *_config_lines(f)]))


@app.command(context_settings={"ignore_unknown_options": True})
@grouped
def harness(
    model: Model,
    arguments: Annotated[list[str], Argument(help="Those of lm-eval, such as --tasks piqa.")],
    max_length: Annotated[int | None, Option(help="Longer inputs lose their start.")] = None,
    scaling: Scaling = Scaling(),
    load: Loading = Loading(),
) -> None:
    """Run lm-evaluation-harness."""
    try:
        from lm_eval.__main__ import cli_evaluate

        from llm.evaluate.harness import RopewalkLM
    except ModuleNotFoundError as error:
        raise UserError(f'{error}; run pip install ".[harness]" in the clone') from None
    RopewalkLM.preloaded[model] = load(model, **scaling._asdict())
    settings = json.dumps({"pretrained": model, "max_length": max_length})
    sys.argv = ["lm-eval", "run", "--model", "ropewalk", "--model_args", settings, *arguments]
    cli_evaluate()


def _in_force(f: dict[str, Any]) -> str:
    weights = f" with {f['quantization']} weights" if f["quantization"] else ""
    rope = describe_rope(f["rope"])
    return f"in {f['dtype']}{weights}; {rope}; trained length {f['trained_length']:,}"


def _retrieval_table(f: dict[str, Any]) -> str:
    depths = max((result["by_depth"] for result in f["results"]), key=len)
    rows = [
        [
            "task",
            "length",
            "score",
            "95%",
            *(f"@{d['depth']:.0%}" for d in depths),
            "s/prompt",
            "peak GB",
        ]
    ]
    for r in f["results"]:
        by_depth = [f"{row['score']:.0%}" for row in r["by_depth"]] or [""] * len(depths)
        score = f"{r['score']:.0%}", "{:.0%}-{:.0%}".format(*r["interval"])
        cost = f"{r['seconds_per_prompt']:.2f}", f"{r['peak_memory_bytes'] / 1e9:.1f}"
        rows.append([r["task"], f"{r['length']:,}", *score, *by_depth, *cost])
    means = ", ".join(f"{row['score']:.1%} at {row['length']:,}" for row in f["by_length"])
    reach = f"{f['effective_length']:,}" if f["effective_length"] else "none of these"
    return f"{as_table(rows)}\nmean {means}; effective length {reach}\n{_in_force(f)}"


def _config_lines(f: dict[str, Any]) -> list[str]:
    places = {
        "options": "in a command",
        "run_file": "in a run file",
        "config_json": "in config.json, in place of any rope_parameters",
    }
    return [f"{place}:\n  {f[key]}" for key, place in places.items() if key in f]
