"""A checkpoint's chat template. It is a stranger's code, so it runs in Jinja's sandbox."""

import datetime
import functools
import json
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

type Messages = Sequence[Mapping[str, str]]

MAX_SECONDS = 5
MAX_LENGTH = 1 << 28  # characters


def template_of(tokenizer: Tokenizer) -> str | None:
    if file := tokenizer.companions.get("chat_template.jinja"):
        return file.decode("utf-8-sig", "replace")
    template = tokenizer.settings("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = next((t.get("template") for t in template if t.get("name") == "default"), None)
    return template


def special_tokens(tokenizer: Tokenizer) -> dict[str, Any]:
    """By names such as `bos_token`."""
    settings = tokenizer.settings("special_tokens_map.json")
    settings |= {k: v for k, v in tokenizer.settings("tokenizer_config.json").items() if v}
    return {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


class Template:
    def __init__(self, tokenizer: Tokenizer, day: datetime.date | None = None) -> None:
        """`day` is what it is told of the date, if not the truth."""
        if not (text := template_of(tokenizer)):
            raise UserError(
                "this model has no chat template; give it raw text, or take an instruct model"
            )
        self._text, self._tokens, self._day = text, special_tokens(tokenizer), day

    def render(self, messages: Messages, open_reply: bool = True, tools: Any = None) -> str:
        """`open_reply` ends the text with the start of the assistant's turn."""
        deadline, tracer = time.monotonic() + MAX_SECONDS, sys.gettrace()

        def watch(frame: Any, *_: Any) -> Any:  # the sandbox does not bound loops
            if time.monotonic() > deadline:
                raise TimeoutError(f"it ran for more than {MAX_SECONDS} s")
            return watch if frame.f_code.co_filename == "<template>" else None

        try:
            compiled = _compiled(self._text)
            sys.settrace(watch)
            return compiled.render(
                messages=messages,
                add_generation_prompt=open_reply,
                tools=tools,
                documents=None,
                strftime_now=(self._day or datetime.date.today()).strftime,
                **self._tokens,
            )
        except Exception as error:  # a template can raise anything
            raise UserError(f"the model's chat template failed: {error}") from None
        finally:
            sys.settrace(tracer)


def render(tokenizer: Tokenizer, messages: Messages, open_reply: bool = True) -> str:
    return Template(tokenizer).render(messages, open_reply)


def fingerprint(tokenizer: Tokenizer) -> list[Any]:
    """What a conversation's ids depend on, besides the tokenizer's own file."""
    return [template_of(tokenizer), special_tokens(tokenizer), tokenizer.stop_ids]


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(x) if isinstance(x, int | float) else len(x) for x in (left, right)]
        if operator == "**" or sizes[0] * sizes[1] > MAX_LENGTH:
            raise OverflowError("it computes a value that is too large")
        return left * right


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes none."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    """With the settings and helpers that templates on the Hub are written for."""

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return sandbox.from_string(template, {"raise_exception": refuse})
