"""A checkpoint's chat template. It is a stranger's code, so it runs in Jinja's sandbox."""

import datetime
import functools
import json
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import psutil
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llm.data.text import check_utf8
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

type Messages = Sequence[Mapping[str, str]]

MAX_SECONDS = 5
MAX_LENGTH = 1 << 20  # characters of the template
_MAX_NUMBER = 1 << 24  # of those that it repeats or pads by
MAX_BYTES = 1 << 30


def template_of(tokenizer: Tokenizer) -> str | None:
    if file := tokenizer.companions.get("chat_template.jinja"):
        return file.decode("utf-8-sig", "surrogateescape")
    template = tokenizer.settings("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        named = {str(t.get("name")): t.get("template") for t in template if isinstance(t, dict)}
        template = named.get("default")
    return template if isinstance(template, str) else None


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
        if len(text) > MAX_LENGTH:
            raise UserError(f"a chat template may have {MAX_LENGTH:,} characters")
        check_utf8(text, "the chat template", 1)
        self._text, self._tokens, self._day = text, special_tokens(tokenizer), day

    def render(self, messages: Messages, open_reply: bool = True, tools: Any = None) -> str:
        """`open_reply` ends the text with the start of the assistant's turn."""
        tracer = sys.gettrace()
        try:
            sys.settrace(_Watch())  # compiling evaluates constant expressions
            return _compiled(self._text).render(
                messages=messages,
                add_generation_prompt=open_reply,
                tools=tools,
                documents=None,
                strftime_now=(self._day or datetime.date.today()).strftime,
                **self._tokens,
            )
        except (Exception, _Overrun) as error:  # a template can raise anything
            raise UserError(f"the model's chat template failed: {error}") from None
        finally:
            sys.settrace(tracer)


def render(tokenizer: Tokenizer, messages: Messages, open_reply: bool = True) -> str:
    return Template(tokenizer).render(messages, open_reply)


def fingerprint(tokenizer: Tokenizer) -> list[Any]:
    """What a conversation's ids depend on, besides the tokenizer's own file."""
    return [template_of(tokenizer), special_tokens(tokenizer), tokenizer.stop_ids]


class _Overrun(BaseException):
    """Jinja swallows an `Exception` in places, and Python drops a tracer that has raised."""


class _Watch:
    """A tracer, since the sandbox bounds neither loops nor memory."""

    def __init__(self) -> None:
        self._started = self._looked = time.monotonic()
        self._held = 0

    def __call__(self, frame: Any, *_: Any) -> Any:
        if (now := time.monotonic()) > self._looked + 0.01:  # most have finished by then
            self._looked, held = now, psutil.Process().memory_info().rss
            self._held = self._held or held
            if now > self._started + MAX_SECONDS:
                raise _Overrun(f"it ran for more than {MAX_SECONDS} s")
            if held > self._held + MAX_BYTES:
                raise _Overrun(f"it took more than {MAX_BYTES >> 20} MiB")
        return self if frame.f_code.co_filename == "<template>" else None


def _bounded(function: Callable[..., Any]) -> Callable[..., Any]:
    """One call can pad a text to any width, where the tracer does not see it."""

    @functools.wraps(function)
    def call(*given: Any, **named: Any) -> Any:
        _refuse(any(isinstance(x, int) and x > _MAX_NUMBER for x in (*given[1:], *named.values())))
        return function(*given, **named)

    return call


def _refuse(too_large: object) -> None:
    if too_large:
        raise OverflowError("it computes a value that is too large")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])
    call = _bounded(ImmutableSandboxedEnvironment.call)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _refuse(isinstance(left, str) and re.search(r"%\W*\d{8}", left))
            return left % right
        sizes = [abs(x) if isinstance(x, int | float) else len(x) for x in (left, right)]
        _refuse(operator == "**" or sizes[0] * sizes[1] > _MAX_NUMBER)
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
    sandbox.filters = {name: _bounded(each) for name, each in sandbox.filters.items()}
    return sandbox.from_string(template, {"raise_exception": refuse})
