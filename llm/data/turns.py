"""Tokenizes a conversation, and finds the assistant's tokens in it."""

import datetime
import json
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from llm.data import chat
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.files import local_path

log = logging.getLogger(__name__)

# For templates that state the date. The real one would change a run's tokens overnight.
_DAY = datetime.date(2026, 1, 1)
_PROBE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "yes"}]
_MARK = re.compile(r"<[|\uff5c][^<>]+>|<\w+_of_turn>")
_PLAIN_TEMPLATE = """\
{{ %s }}{%% for message in messages %%}
{{ '### ' + message.role | capitalize + '\\n' + message.content }}\
{{ %s if message.role == 'assistant' }}{{ '\\n\\n' }}\
{%% endfor %%}
{{ '### Assistant\\n' if add_generation_prompt }}"""


class Reply(NamedTuple):
    ids: list[int]
    """Of the conversation up to this turn."""
    start: int
    end: int
    """`ids[start:end]` is what the model would generate, with the token that stops it."""
    text: str


class Speller:
    """Without a template, or if `plain`, the turns' texts are simply joined."""

    def __init__(self, tokenizer: Tokenizer, plain: bool = False) -> None:
        self._tokenizer, self._stops = tokenizer, set(tokenizer.stop_ids)
        self.template = None
        if chat.template_of(tokenizer) and not plain:
            self.template = chat.Template(tokenizer, _DAY)
            self._stops.update(_end_of_turn(tokenizer))

    def prompt(self, turns: chat.Messages, tools: Any = None) -> list[int]:
        return self._encoded(self._text(turns, True, tools))

    def reply(self, turns: chat.Messages, tools: Any = None) -> Reply:
        """The last turn. A token that spans the join of prompt and reply belongs to the reply."""
        prompt, text = self._text(turns[:-1], True, tools), self._text(turns, False, tools)
        if not text.startswith(prompt) and len(turns) > 1:
            # Some templates write the system message only into a question that is still open.
            _, *question = prompt.rpartition(turns[-2]["content"].strip() or prompt)
            if (question_text := "".join(question)) in text:
                text = prompt + text.rpartition(question_text)[2]
        ids = self._encoded(text)
        start = shared_length(ids, self._encoded(prompt))
        for end in range(start, len(ids)):
            if ids[end] in self._stops and not self._tokenizer.decode(ids[end + 1 :]).strip():
                return Reply(ids, start, end + 1, text)
        ids += self._tokenizer.ending
        return Reply(ids, start, len(ids), text)

    def _text(self, turns: chat.Messages, open_reply: bool, tools: Any) -> str:
        return self.template.render(turns, open_reply, tools) if self.template else joined(turns)

    def _encoded(self, text: str) -> list[int]:
        """With one start token, which a template writes itself."""
        if self.template:
            return self._tokenizer.encode_marked(text)
        (ids,), prefix = self._tokenizer.encode_plain([text]), self._tokenizer.prefix
        return ids if ids[: len(prefix)] == prefix else prefix + ids


def joined(turns: chat.Messages) -> str:
    return "".join(turn["content"] + "\n\n" * (turn["role"] == "system") for turn in turns)


def shared_length(first: Sequence[int], second: Iterable[int]) -> int:
    matches = [a == b for a, b in zip(first, second, strict=False)]
    return [*matches, False].index(False)


def give_template(tokenizer: Tokenizer, source: str | None) -> None:
    """From a file or from another model. By default a plain one, which needs no new tokens."""
    if source is None:
        marks = ("".join(map(tokenizer.token_of, n)) for n in (tokenizer.prefix, tokenizer.ending))
        template = _PLAIN_TEMPLATE % tuple(json.dumps(mark, ensure_ascii=False) for mark in marks)
    elif (path := local_path(source)).is_file():
        template = path.read_text("utf-8-sig", "replace")
    elif not (template := chat.template_of(load_tokenizer(source)) or ""):
        raise UserError(f"objective.chat_template: {source} has no chat template")
    remove_template(tokenizer)
    settings = tokenizer.settings("tokenizer_config.json")
    settings.setdefault("eos_token", tokenizer.eos_token)
    if tokenizer.prefix:
        settings.setdefault("bos_token", tokenizer.token_of(tokenizer.prefix[0]))
    tokenizer.companions["tokenizer_config.json"] = json.dumps(settings).encode()
    tokenizer.companions["chat_template.jinja"] = template.encode()
    written = _MARK.findall(chat.render(tokenizer, _PROBE))
    if missing := [mark for mark in written if tokenizer.id_of(mark) is None]:
        raise UserError(
            f"objective.chat_template writes {missing[0]}, which is no token of this model; "
            "leave it out, or take a template of the model's own family"
        )


def remove_template(tokenizer: Tokenizer) -> None:
    settings = tokenizer.settings("tokenizer_config.json")
    settings.pop("chat_template", None)
    tokenizer.companions["tokenizer_config.json"] = json.dumps(settings).encode()
    tokenizer.companions.pop("chat_template.jinja", None)


def stop_at_end_of_turn(tokenizer: Tokenizer) -> None:
    """A base model's settings often lack the token with which its template ends a reply."""
    for token in set(_end_of_turn(tokenizer)) - set(tokenizer.stop_ids):
        log.info("replies will end at %s", tokenizer.token_of(token))
        settings = tokenizer.settings("generation_config.json")
        settings["eos_token_id"] = [token, *tokenizer.stop_ids]
        tokenizer.companions["generation_config.json"] = json.dumps(settings).encode()


def _end_of_turn(tokenizer: Tokenizer) -> list[int]:
    closing = chat.render(tokenizer, _PROBE, open_reply=False).rpartition("yes")[2]
    # One space alone has no text either.
    return [n for n in tokenizer.encode_marked(closing) if not tokenizer.decode([n] * 2)][:1]
