"""Reads conversations, preference pairs and prompts, in the shapes that people keep them in."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from llm.data.answers import final_number
from llm.data.formats import checked_text, whole_records
from llm.data.text import naming
from llm.errors import UserError

type Turns = list[dict[str, Any]]

_MESSAGES = "messages", "conversations", "conversation"
# Beside an instruction, `prompt` is usually the finished text, with its answer.
_PROMPT = "instruction", "prompt", "question", "problem"
_MORE = "input", "context"
_REPLY = "completion", "response", "output", "solution", "answer"
_SYSTEM = "system", "system_prompt"
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"], "assistant"),
    "tool": "tool",
}
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_PRINTED_MESSAGES = re.compile(r"""\[\{["'](role|content|from)["']: """)


class Dialogues(NamedTuple):
    """What an objective takes from each record. It is part of a token store's name."""

    kind: Literal["replies", "pairs", "scored_pairs", "prompts"]
    length: int
    """The most tokens that a prompt and a reply may have. For `prompts`, a prompt alone."""
    plain: bool = False
    """Joins texts as they are, even if there is a chat template."""
    system: str | None = None
    answers: tuple[tuple[str, bool], ...] = ()
    """The fields that rewards read, each with whether it must hold a number."""
    whole_records: bool = False
    """Whether a reward may read the other fields too."""
    layout: int = 1
    """Counts changes in how examples are stored and packed."""


class Dialogue(NamedTuple):
    place: str
    sides: tuple[Turns, ...]
    """One conversation, or the chosen and the rejected one."""
    start: int
    """How many turns are the prompt."""
    is_chat: bool
    """False for bare texts, which need no template."""
    record: dict[str, Any]
    fields: list[str]
    """Those that were read."""
    tools: Any

    @property
    def suits_chat(self) -> bool:
        """Only a `prompt` or an `input` can be expected to lead into its reply by itself."""
        return self.is_chat or bool({"instruction", "question", "problem"} & set(self.fields))


def read_dialogues(path: Path, wanted: Dialogues) -> Iterator[Dialogue]:
    with naming(path):
        for place, record in whole_records(path):
            yield _Row(place, record).dialogue(wanted)


def messages_of(given: list[Any], place: str) -> Turns:
    return list(map(_Row(place, {}).message, given))


def field_of(record: dict[str, Any], name: str) -> Any:
    """In any letter case. None if it is missing."""
    alike = (value for key, value in record.items() if key.strip().lower() == name.lower())
    value = record[name] if name in record else next(alike, None)
    return None if isinstance(value, float) and math.isnan(value) else value  # an empty cell


class _Row:
    def __init__(self, place: str, record: dict[str, Any]) -> None:
        self.place, self.record = place, record
        self.is_chat, self.fields = False, list[str]()

    def dialogue(self, wanted: Dialogues) -> Dialogue:
        if wanted.kind == "prompts":
            prompt = self._prompt()
            while prompt and prompt[-1]["role"] == "assistant":
                prompt = prompt[:-1]
            sides, start = [prompt], len(prompt)
            self._check_answers(wanted)
        elif wanted.kind != "replies":
            sides = self._transcripts() or [self._side("chosen"), self._side("rejected")]
            if sides[0][:-1] != sides[1][:-1]:
                raise self._error("chosen and rejected may differ only in their last turn")
            start = max(0, len(sides[0]) - 1)
        elif self._has(*_MESSAGES):
            sides, start = [self._turns(self._find(_MESSAGES), None)], 0
        else:
            prompt = self._prompt()
            sides, start = [prompt + self._turns(self._find(_REPLY), "assistant")], len(prompt)
        system = (self._has(*_SYSTEM) and self._text(self._find(_SYSTEM))) or wanted.system
        if system and not any(turn["role"] == "system" for turn in sides[0]):
            sides, start = [[_turn("system", system), *side] for side in sides], start + 1
        tools = self._parsed(field_of(self.record, "tools") or None, "tools")
        fields = list(dict.fromkeys(self.fields))
        return Dialogue(self.place, tuple(sides), start, self.is_chat, self.record, fields, tools)

    def _prompt(self) -> Turns:
        name = self._find(_PROMPT + _MESSAGES + _MORE)
        turns = self._turns(name, None if name in _MESSAGES else "user")
        if name in _PROMPT and isinstance(field_of(self.record, name), str):
            others = (*_MORE, "question") if name == "instruction" else _MORE
            more = [self._text(self._find((each,))) for each in others if self._has(each)]
            turns[0]["content"] = "\n\n".join(filter(str.strip, [turns[0]["content"], *more]))
        return self._history() + turns

    def _history(self) -> Turns:
        """Alpaca's earlier turns."""
        history = field_of(self.record, "history") or []
        if not isinstance(history, list) or any(
            not isinstance(pair, list) or len(pair) != 2 for pair in history
        ):
            raise self._error("'history' must be a list of [question, reply] pairs")
        self.is_chat |= bool(history)
        return [
            _turn(role, checked_text(text, "history", self.place))
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def _transcripts(self) -> list[Turns]:
        """Two texts of turns, as in Anthropic's HH-RLHF. The replies start where they part."""
        texts = [field_of(self.record, name) for name in ("chosen", "rejected")]
        if self._has(*_PROMPT) or not all(isinstance(t, str) and _SPEAKER.match(t) for t in texts):
            return []
        texts = [self._text(self._find((name,))) for name in ("chosen", "rejected")]
        before, mark, _ = os.path.commonprefix(texts).rpartition("\n\nAssistant:")  # noqa: RUF071
        if not mark:
            raise self._error("chosen and rejected differ before the assistant's first turn")
        spoken = itertools.batched(_SPEAKER.split(before)[1:], 2, strict=True)
        prompt, self.is_chat = [_turn(_ROLES[role.lower()], text) for role, text in spoken], True
        return [[*prompt, _turn("assistant", t[len(before + mark) :].lstrip())] for t in texts]

    def _side(self, name: str) -> Turns:
        """A reply goes behind the prompt; a whole conversation has its own."""
        turns = self._turns(self._find((name,)), "assistant") or [_turn("assistant", "")]
        if turns[-1]["role"] != "assistant":
            raise self._error(f"{name!r} must end with the assistant's turn")
        return self._prompt() + turns if turns[0]["role"] == "assistant" else turns

    def _turns(self, name: str, role: str | None) -> Turns:
        """A text is one turn of `role`."""
        value = field_of(self.record, name)
        if not isinstance(value, list | dict):
            if not role or _PRINTED_MESSAGES.match(str(value)):
                raise self._error(f"{name!r} must be a list of messages, not {value!r:.60}")
            return [_turn(role, self._text(name))]
        self.is_chat = True
        return [self.message(each) for each in (value if isinstance(value, list) else [value])]

    def message(self, given: Any) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise self._error(f'a message is {{"role": ..., "content": ...}}, not {given!r:.60}')
        # Parquet gives every message the keys of all.
        rest = {key.lower(): value for key, value in given.items() if value is not None}
        role, content = rest.pop("role", rest.pop("from", None)), rest.pop("value", None)
        if (known := _ROLES.get(str(role).strip().lower())) is None:
            raise self._error(f"the role {role!r:.60} is not one of {', '.join(_ROLES)}")
        content = rest.pop("content", "" if "tool_calls" in rest else content)
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(checked_text(p.get("text"), "text", self.place) for p in content)
        if isinstance(calls := rest.get("tool_calls"), list):
            rest["tool_calls"] = list(map(self._call, calls))
        return _turn(known, checked_text(content, "content", self.place)) | rest

    def _call(self, call: Any) -> Any:
        """OpenAI's format has the arguments as text, and templates want an object."""
        if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
            return call
        arguments = self._parsed(function.get("arguments"), "arguments")
        return call | {"function": function | {"arguments": arguments}}

    def _parsed(self, value: Any, name: str) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise self._error(f"{name!r} is not JSON: {error}") from None

    def _check_answers(self, wanted: Dialogues) -> None:
        for name, numeric in wanted.answers:
            answer = self._text(self._find((name,)))
            if numeric and final_number(answer, strict=True) is None:
                raise self._error(f"{name!r} is no number, and has none after ####: {answer!r:.60}")

    def _has(self, *names: str) -> bool:
        return any(field_of(self.record, name) is not None for name in names)

    def _find(self, names: tuple[str, ...]) -> str:
        if not self._has(*names):
            wanted = " or ".join(map(repr, names[:5]))
            raise self._error(f"no value for {wanted}; the row has {list(self.record)[:20]}")
        self.fields.append(next(filter(self._has, names)))
        return self.fields[-1]

    def _text(self, name: str) -> str:
        value = field_of(self.record, name)
        return str(value) if type(value) in (int, float) else checked_text(value, name, self.place)

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}
