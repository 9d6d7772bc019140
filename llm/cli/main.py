"""The `ropewalk` command. Each command imports the library itself, to keep `--help` quick."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import llm
from llm import messages
from llm.accelerators import ACCELERATORS
from llm.cli import evaluate, generate, inspect
from llm.cli import scaling as scaling_laws
from llm.cli.options import (
    ANY_MODEL,
    STYLE,
    Json,
    Model,
    Overrides,
    RunFile,
    Scaling,
    TextField,
    ending_at_a_signal,
    grouped,
    report,
)
from llm.cluster import hosts, launcher, membership
from llm.errors import Diverged, UserError
from llm.files import local_path, write_atomically

_WRONG_PATH = FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError
app = typer.Typer(
    help="Train transformers in JAX, convert and measure them, and generate from them.",
    add_completion=False,
    pretty_exceptions_enable=False,
    **STYLE,
)
data = typer.Typer(help="Work with training data.", **STYLE)
tokenizer = typer.Typer(help="Work with tokenizers.", **STYLE)
app.add_typer(evaluate.app, name="eval")
app.add_typer(scaling_laws.app, name="scaling")
app.add_typer(data, name="data")
app.add_typer(tokenizer, name="tokenizer")

FromStep = Annotated[
    int | None, Option(help="Go back to this step's checkpoint. Later ones are set aside.")
]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("ropewalk", version("ropewalk"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def train(
    config: RunFile, overrides: Overrides = None, from_step: FromStep = None, as_json: Json = False
) -> None:
    """Train a model. Run the same command again to resume."""
    with ending_at_a_signal():
        result = llm.train(llm.load_config(config, overrides or ()), from_step)
    figures = {"checkpoint": str(result.checkpoint), **result.metrics}
    report(figures if as_json else result.checkpoint)


@app.command()
def launch(
    config: RunFile,
    processes: Annotated[int, Option(min=1, max=256, help="They share the GPUs or the cores.")],
    overrides: Overrides = None,
    restarts: Annotated[int, Option(min=0, help="How often to resume after a crash.")] = 0,
    from_step: FromStep = None,
    as_json: Json = False,
) -> None:
    """Train as several processes on this machine."""
    options = ["--json"] * as_json + [f"--from-step={from_step}"] * (from_step is not None)
    command = [
        sys.executable,
        "-P",
        "-m",
        "llm",
        "train",
        *options,
        "--",
        config,
        *(overrides or ()),
    ]
    raise typer.Exit(launcher.launch(command, processes, restarts))


@app.command()
def plan(
    config: Annotated[str, Argument(metavar="CONFIG", help=f"A run file. Or: {ANY_MODEL}")],
    overrides: Overrides = None,
    hardware: Annotated[str, Option(help=", ".join(ACCELERATORS))] = "h100",
    devices: Annotated[int, Option(help="GPUs or TPU chips in all.")] = 8,
    check: Annotated[bool, Option("--compile", help="Compile the winner for H100s.")] = False,
    law: Annotated[str | None, Option(metavar="RUNS.csv", help="Predicts the loss.")] = None,
    as_json: Json = False,
) -> None:
    """Estimate memory and cost, and rank the meshes, without the hardware."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # a GPU here may be in use, or have no driver
    from llm.cli import plan_report

    figures = llm.plan(config, hardware, devices, overrides or (), compile=check, law=law)
    (report if as_json else plan_report.show)(figures)


@app.command()
@grouped
def convert(
    source: Annotated[str, Argument(metavar="SOURCE", help=ANY_MODEL)],
    destination: Annotated[str, Argument(metavar="DEST", help="A folder that is new or empty.")],
    to: Annotated[
        str, Option(help="ropewalk, hf, or peft for a run's adapters alone.")
    ] = "ropewalk",
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16 or float16. By default the source's.")
    ] = None,
    scaling: Scaling = Scaling(),
) -> None:
    """Convert a checkpoint from or to the Hugging Face format."""
    print(llm.convert(source, destination, to=to, dtype=dtype, **scaling._asdict()))


app.command()(generate.generate)
app.command()(generate.chat)
app.command()(inspect.inspect)


@app.command()
def quantize(
    model: Model,
    destination: Annotated[str, Argument(metavar="DEST", help="A folder that is new or empty.")],
    to: Annotated[str, Option(help="int8 or int4.")] = "int8",
    text: Annotated[list[str] | None, Option(help="To score. By default Python's help.")] = None,
    length: Annotated[int, Option(help="Tokens in a window.")] = 512,
    max_windows: Annotated[int, Option(help="How many to score.")] = 8,
    text_field: TextField = "text",
    as_json: Json = False,
) -> None:
    """Save a model with smaller weights, and report the change in size and in perplexity."""
    scored = {"length": length, "max_windows": max_windows, "text_field": text_field}
    f = llm.quantize(model, destination, to, text=text or (), **scored)
    line = f"{destination}: {to}, " + " to ".join(f"{n / 1e6:,.2f} MB" for n in f["bytes"].values())
    if change := f["perplexity"]:
        before, after = change["before"], change["after"]
        line += f"; perplexity {before:,.2f} to {after:,.2f} ({after / before - 1:+.1%})"
    report(f if as_json else line)


@app.command()
def examples(
    destination: Annotated[str, Argument(metavar="[DEST]", help="The folder to copy into.")] = ".",
) -> None:
    """Copy the example run files and cluster scripts to configs/ and launch/."""
    home = Path(llm.__file__).parents[1]  # a clone, or where the package is installed
    home = home / "ropewalk_examples" if (home / "ropewalk_examples").exists() else home
    for file in sorted([*home.glob("configs/*"), *home.glob("launch/*")]):
        copy = local_path(destination) / file.relative_to(home)
        if copy.exists():
            report(f"{copy} is there already")
        else:
            copy.parent.mkdir(parents=True, exist_ok=True)
            report(shutil.copy(file, copy))


@data.command()
def prepare(config: RunFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Check and tokenize a run's data ahead of training."""
    from llm.data.selection import Selection
    from llm.training.job import prepare_data

    corpus = prepare_data(llm.load_config(config, overrides or ()))
    rows, lines = [], []
    for split, found in [("train", each) for each, _ in corpus.train] + [("valid", corpus.valid)]:
        if isinstance(found, Selection):
            store, noun, counts = found.store, "examples", {"examples": len(found), **found.census}
        elif found:
            store, noun, counts = found, "documents", {"documents": len(found.starts)}
        else:
            continue
        rows.append({"split": split, **counts, "tokens": found.tokens, "store": str(store.folder)})
        lines.append(f"{split}: {counts[noun]:,} {noun}, {found.tokens:,} tokens in {store.folder}")
    report({"stores": rows} if as_json else "\n".join(lines))


@data.command()
def show(
    config: RunFile,
    overrides: Overrides = None,
    row: Annotated[int, Option(min=1, help="Counted over the training files.")] = 1,
    as_json: Json = False,
) -> None:
    """Show the tokens of a row of conversations, pairs or prompts, and which are trained."""
    from llm.training import preview

    shown = preview.row_of(llm.load_config(config, overrides or ()), row)
    report(shown if as_json else preview.as_text(shown, sys.stdout.isatty()))


@tokenizer.command("train")
def train_tokenizer(
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Files, folders or globs.")],
    output: Annotated[str, Option(help="The SentencePiece model to write.")] = "tokenizer.model",
    vocab_size: Annotated[int, Option(help="A small corpus may give fewer.")] = 8192,
    text_field: TextField = "text",
    as_json: Json = False,
) -> None:
    """Train a lossless SentencePiece tokenizer."""
    from llm.data.config import TokenizerConfig, files_at

    if (destination := local_path(output)).exists():
        raise UserError(f"{output} exists; remove it or choose another --output")
    trained = TokenizerConfig.parse({"vocab_size": vocab_size}).build(files_at(paths, text_field))
    write_atomically(destination, trained.content)
    figures = {"path": output, "vocab_size": trained.vocab_size}
    report(figures if as_json else f"{output}: {trained.vocab_size:,} tokens")


def _stop(number: int, _: object) -> None:
    hosts.abandon(128 + number, f"it was sent {signal.Signals(number).name}")
    sys.exit(128 + number)  # as an exception, so that unfinished files are cleared away


def main(arguments: list[str] | None = None) -> None:
    messages.show()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        if membership.find(os.environ):  # Gloo prints its notices where our results go
            sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
            os.dup2(2, 1)
        app(arguments, prog_name="ropewalk")
    except (UserError, Diverged, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1 if isinstance(error, Diverged) else 2
        if hosts.count() > 1 and not isinstance(error, (UserError, Diverged, *_WRONG_PATH)):
            status = hosts.CRASHED  # storage may recover, or another process may have died
        hosts.abandon(status, str(error))
        sys.exit(status)
