"""Tokenizes a conversation, and finds the assistant's tokens in it."""

import datetime
import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from llm.data import chat
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.files import local_path

log = logging.getLogger(__name__)

# For templates that state the date. The real one would change a run's tokens overnight.
_DAY = datetime.date(2026, 1, 1)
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


class Speller:
    """Without a template, or if `plain`, the turns' texts are simply joined."""

    def __init__(self, tokenizer: Tokenizer, plain: bool = False) -> None:
        self._tokenizer, self._stops = tokenizer, set(tokenizer.stop_ids)
        templated = chat.template_of(tokenizer) and not plain
        self.template = chat.Template(tokenizer, _DAY) if templated else None

    def ids(self, turns: chat.Messages, open_reply: bool, tools: Any = None) -> list[int]:
        if self.template:  # it writes the start token itself
            return self._tokenizer.encode_marked(self.template.render(turns, open_reply, tools))
        return self._tokenizer.prefix + self._tokenizer.encode_plain([joined(turns)])[0]

    def reply(self, turns: chat.Messages, tools: Any = None) -> Reply:
        """The last turn. A token that spans the join of prompt and reply belongs to the reply."""
        ids = self.ids(turns, False, tools)
        start = shared_length(ids, self.ids(turns[:-1], True, tools))
        for end in range(start, len(ids)):
            if ids[end] in self._stops and not self._tokenizer.decode(ids[end + 1 :]).strip():
                return Reply(ids, start, end + 1)
        ids += self._tokenizer.ending
        return Reply(ids, start, len(ids))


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
    settings = tokenizer.settings("tokenizer_config.json")
    settings.pop("chat_template", None)
    settings.setdefault("eos_token", tokenizer.eos_token)
    if tokenizer.prefix:
        settings.setdefault("bos_token", tokenizer.token_of(tokenizer.prefix[0]))
    tokenizer.companions["tokenizer_config.json"] = json.dumps(settings).encode()
    tokenizer.companions["chat_template.jinja"] = template.encode()


def stop_at_end_of_turn(tokenizer: Tokenizer) -> None:
    """A base model's settings often lack the token with which its template ends a reply."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "yes"}]
    text = chat.Template(tokenizer).render(turns, open_reply=False)
    closing = tokenizer.encode_marked(text.rpartition("yes")[2])
    marks = [token for token in closing if not tokenizer.decode([token])]
    if marks and marks[0] not in tokenizer.stop_ids:
        log.info("replies will end at %s", tokenizer.token_of(marks[0]))
        settings = tokenizer.settings("generation_config.json")
        settings["eos_token_id"] = [marks[0], *tokenizer.stop_ids]
        tokenizer.companions["generation_config.json"] = json.dumps(settings).encode()
