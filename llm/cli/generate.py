"""`ropewalk generate` and `ropewalk chat`."""

import contextlib
import dataclasses
import io
import itertools
import logging
import re
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from typer import Option

from llm.cli.options import Json, Loading, Model, Scaling, describe_rope, grouped, report
from llm.cluster import hosts
from llm.errors import UserError

log = logging.getLogger(__name__)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Decoding(NamedTuple):
    """What is left out is as the checkpoint states it, if it does."""

    max_new_tokens: Annotated[
        int | None, Option(help="The most tokens to add; 100, or 512 in a chat.")
    ] = None
    temperature: Annotated[float | None, Option(help="0 always takes the likeliest token.")] = None
    top_k: Annotated[int | None, Option(help="Sample among this many likeliest tokens.")] = None
    top_p: Annotated[
        float | None, Option(help="Sample among the likeliest with this much mass.")
    ] = None
    min_p: Annotated[float | None, Option(help="The least probability, relative to the best.")] = (
        None
    )
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, for tokens already seen.")
    ] = None
    stop: Annotated[list[str] | None, Option(help="A string or token that ends the text.")] = None
    seed: Annotated[int | None, Option(help="Random if left out.")] = None
    draft: Annotated[
        str | None, Option(metavar="MODEL", help="Guesses tokens ahead; or ngram.")
    ] = None
    draft_tokens: Annotated[int | None, Option(help="How many it guesses at a time.")] = None

    def options(self, load: Loading, model: Any) -> dict[str, Any]:
        if self.draft in (None, "ngram"):
            return self._asdict()
        sizes = model.mesh and [f"{axis}={size}" for axis, size in model.mesh.shape.items()]
        return self._asdict() | {"draft": load._replace(mesh=sizes)(self.draft)}


@grouped
def generate(
    model: Model,
    prompt: Annotated[
        list[str] | None, Option(help="Text to continue. Repeat it for a batch.")
    ] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="One on each line, or records with a prompt field.")
    ] = None,
    as_chat: Annotated[bool, Option("--chat", help="Prompts are a user's messages.")] = False,
    decoding: Decoding = Decoding(),
    scaling: Scaling = Scaling(),
    load: Loading = Loading(),
    as_json: Json = False,
) -> None:
    """Continue prompts with a trained model."""
    from llm.data.readers import prompts_in

    if not (texts := [*(prompt or ()), *(prompts_in(prompts) if prompts else ())]):
        raise UserError("give a --prompt, or a file of them with --prompts")
    loaded = load(model, **scaling._asdict())
    job = loaded.start(texts, decoding.options(load, loaded) | {"chat": as_chat})
    echoed = loaded.config.type == "decoder" and not as_chat
    starts = [text if echoed and isinstance(text, str) else "" for text in texts]
    if len(texts) == 1 and not as_json:
        pieces = job.stream()
        for piece in itertools.chain([starts[0] + next(pieces, "")], pieces):  # after any notices
            _show(piece)
        _show("\n")
    else:
        try:
            job.finish()
        except KeyboardInterrupt, SystemExit:
            log.warning("interrupted; these are the texts so far")
            _show_all(job.results, starts, as_json, loaded.in_force | {"interrupted": True})
            raise
        _show_all(job.results, starts, as_json, loaded.in_force)
    if as_json:
        return
    results, rope = job.results, describe_rope(loaded.in_force["rope"])
    kept = "" if (rate := results.acceptance_rate) is None else f", {rate:.0%} of guesses accepted"
    log.info(
        "%s", f"{results.decode_tokens_per_second:,.0f} tokens/s{kept}, seed {results.seed}, {rope}"
    )


def _show_all(results: Any, starts: list[str], as_json: bool, facts: dict[str, Any]) -> None:
    if not as_json:
        texts = (start + result.text for start, result in zip(starts, results, strict=True))
        return _show("\n\n---\n\n".join(texts) + "\n")
    names = "decode_tokens_per_second", "prefill_tokens_per_second", "acceptance_rate", "seed"
    outputs = {"outputs": [dataclasses.asdict(result) for result in results]}
    report(outputs | {name: getattr(results, name) for name in names} | facts)


@grouped
def chat(
    model: Model,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    decoding: Decoding = Decoding(),
    scaling: Scaling = Scaling(),
    load: Loading = Loading(),
) -> None:
    """Talk with a model that has a chat template."""
    loaded = load(model, **scaling._asdict())
    if hosts.count() > 1:
        raise UserError("a chat reads one terminal, so it runs as one process")
    conversation = loaded.chat(system, **decoding.options(load, loaded))
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its line editing)
        log.info("Ctrl-C stops a reply, /reset forgets the conversation, and Ctrl-D leaves.")
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if isinstance(sys.stdin, io.TextIOWrapper):
        # So a bad byte fails only its own message.
        sys.stdin.reconfigure(
            encoding=None if interactive else "utf-8-sig", errors="surrogateescape"
        )
    for line in _lines("> " * interactive):
        if line == "/reset":
            del conversation.messages[system is not None :]
            continue
        try:
            with (
                contextlib.suppress(KeyboardInterrupt),
                contextlib.closing(conversation.stream(line)) as reply,
            ):
                for piece in reply:
                    _show(piece)
        except UserError as error:
            if not interactive:
                raise
            log.error("error: %s", error)
        _show("\n")


def _lines(prompt: str) -> Iterator[str]:
    while True:
        try:
            line = input(prompt).strip()
        except EOFError:
            return _show("\n" * bool(prompt))
        except KeyboardInterrupt:  # drops the line, as a shell does, and keeps the conversation
            _show("\n")
            continue
        if line:
            yield line


def _show(text: str) -> None:
    """A model's control characters must not drive the terminal."""
    if hosts.is_first():
        print(_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
