"""Tokenizes a conversation, and finds the assistant's tokens in it."""

import datetime
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from llm.data import chat
from llm.data.tokenizer import Tokenizer

# For templates that state the date. The real one would change a run's tokens overnight.
_DAY = datetime.date(2026, 1, 1)
PROBE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "yes"}]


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
            self._stops.update(end_of_turn(tokenizer))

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


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return len(os.path.commonprefix([first, second]))  # type: ignore[list-item]  # noqa: RUF071


def end_of_turn(tokenizer: Tokenizer) -> list[int]:
    closing = chat.render(tokenizer, PROBE, open_reply=False).rpartition("yes")[2]
    # One space alone has no text either.
    return [n for n in tokenizer.encode_marked(closing) if not tokenizer.decode([n] * 2)][:1]
