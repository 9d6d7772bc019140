"""The `ropewalk` command. Each command imports the library itself, to keep `--help` quick."""

import dataclasses
import json
import signal
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import llm
from llm import messages
from llm.errors import Diverged, Interrupted, UserError

_STYLE: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}
app = typer.Typer(
    help="Train transformers in JAX, convert them, and generate from them.",
    add_completion=False,
    pretty_exceptions_enable=False,
    **_STYLE,
)
data = typer.Typer(help="Work with training data.", **_STYLE)
tokenizer = typer.Typer(help="Work with tokenizers.", **_STYLE)
app.add_typer(data, name="data")
app.add_typer(tokenizer, name="tokenizer")

RunFile = Annotated[str, Argument(metavar="CONFIG", help="A run file in YAML.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=2000.")
]
_MODEL = "A run folder, a checkpoint, a Hugging Face folder or a Hub name."
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


@app.command()
def train(
    config: RunFile,
    overrides: Overrides = None,
    from_step: Annotated[
        int | None, Option(help="Go back to this step's checkpoint. Later ones are set aside.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a model. Run the same command again to resume."""
    try:
        result = llm.train(llm.load_config(config, overrides or ()), from_step)
    except Interrupted as stop:
        messages.console.print(str(stop))
        raise typer.Exit(128 + stop.signal) from None
    figures = {"checkpoint": str(result.checkpoint), **result.metrics}
    print(json.dumps(figures) if as_json else result.checkpoint)


@app.command()
def convert(
    source: Annotated[str, Argument(metavar="SOURCE", help=_MODEL)],
    destination: Annotated[str, Argument(metavar="DEST", help="A folder that is new or empty.")],
    to: Annotated[str, Option(help="ropewalk or hf.")] = "ropewalk",
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16 or float16. By default the source's.")
    ] = None,
) -> None:
    """Convert a checkpoint from or to the Hugging Face format."""
    print(llm.convert(source, destination, to=to, dtype=dtype))


@app.command()
def generate(
    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL)],
    prompt: Annotated[list[str], Option(help="Text to continue. Repeat it for a batch.")],
    max_new_tokens: Annotated[int, Option(help="The most tokens to add to a prompt.")] = 100,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Sample among the likeliest with this much mass.")] = 1.0,
    stop: Annotated[list[str] | None, Option(help="A token that ends the text.")] = None,
    seed: Annotated[int | None, Option(help="Random if left out.")] = None,
    dtype: Annotated[str, Option(help="auto, float32 or bfloat16.")] = "auto",
    as_json: Json = False,
) -> None:
    """Continue prompts with a trained model."""
    loaded = llm.load(model, dtype=dtype)
    results = loaded.generate(
        prompt,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        stop=stop or (),
        seed=seed,
    )
    rate = results.decode_tokens_per_second
    if as_json:
        outputs = [dataclasses.asdict(result) for result in results]
        print(
            json.dumps({"outputs": outputs, "decode_tokens_per_second": rate, "seed": results.seed})
        )
    else:
        starts = prompt if loaded.config.type == "decoder" else [""] * len(prompt)
        texts = (start + result.text for start, result in zip(starts, results, strict=True))
        print(*texts, sep="\n\n---\n\n")
        messages.console.print(f"{rate:,.0f} tokens/s, seed {results.seed}")


@data.command()
def prepare(config: RunFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Check and tokenize a run's data ahead of training."""
    from llm.training.job import prepare_data

    corpus = prepare_data(llm.load_config(config, overrides or ()))
    stores = [("train", store) for store, _ in corpus.train] + [("valid", corpus.valid)]
    rows = [
        {"split": split, "documents": len(s.starts), "tokens": s.tokens, "store": str(s.folder)}
        for split, s in stores
        if s
    ]
    line = "{split}: {documents:,} documents, {tokens:,} tokens in {store}"
    print(json.dumps({"stores": rows}) if as_json else "\n".join(map(line.format_map, rows)))


@tokenizer.command("train")
def train_tokenizer(
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Files, folders or globs.")],
    output: Annotated[str, Option(help="The SentencePiece model to write.")] = "tokenizer.model",
    vocab_size: Annotated[int, Option(help="A small corpus may give fewer.")] = 8192,
    text_field: Annotated[str, Option(help="The key or column that holds the text.")] = "text",
    as_json: Json = False,
) -> None:
    """Train a lossless SentencePiece tokenizer."""
    from llm.data.config import DataConfig, TokenizerConfig
    from llm.files import local_path, write_atomically

    if (destination := local_path(output)).exists():
        raise UserError(f"{output} exists; remove it or choose another --output")
    corpus = DataConfig.parse({"train": paths, "text_field": text_field})
    trained = TokenizerConfig.parse({"vocab_size": vocab_size}).build(corpus.files(corpus.train))
    write_atomically(destination, trained.content)
    figures = {"path": output, "vocab_size": trained.vocab_size}
    print(json.dumps(figures) if as_json else f"{output}: {trained.vocab_size:,} tokens")


def main(arguments: list[str] | None = None) -> None:
    messages.show()
    # As an exception, so that unfinished files are cleared away.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(arguments, prog_name="ropewalk")
    except (UserError, Diverged, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, Diverged) else 2)
