"""Hides sentences in filler, in a prompt of an exact number of tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from llm.data import chat
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

_MARK = "<<the haystack>>"
_ANCHOR = "a"


class Puzzle(NamedTuple):
    """Each text but the first begins with the space or line break that comes before it."""

    introduction: str
    needles: Sequence[tuple[float, str]]
    """With their depths, from 0 to 1."""
    question: str
    cue: str
    """The start of the answer."""
    answers: Sequence[str]
    alternatives: bool = False
    """Whether one of the answers is enough."""

    def score(self, reply: str) -> float:
        found = [answer.casefold() in reply.casefold() for answer in self.answers]
        return float(any(found)) if self.alternatives else sum(found) / len(found)


class Haystack:
    """One filler for many puzzles, so that their prompts share a prefix up to the first needle."""

    def __init__(
        self, tokenizer: Tokenizer, filler: Iterator[str], length: int, as_chat: bool
    ) -> None:
        self._tokenizer, self._length, self._as_chat = tokenizer, length, as_chat
        rows: list[list[int]] = []
        size = 0
        while size < length:
            rows += (
                more := self._behind(tokenizer.encode_plain, list(itertools.islice(filler, 64)))
            )
            size += (added := sum(map(len, more)))
            if not added:
                raise UserError("the tokenizer finds no tokens in the haystack")
        self._ids = list(itertools.chain.from_iterable(rows))
        self._gaps = np.cumsum([0, *map(len, rows)])

    def prompt(self, puzzle: Puzzle) -> list[int]:
        """A needle goes between two sentences. The last sentence is cut short to fit."""
        head, tail = self._frame(puzzle)
        depths, texts = zip(*sorted(puzzle.needles, key=lambda needle: needle[0]), strict=True)
        needles = self._behind(self._tokenizer.encode_plain, texts)
        least = len(head) + sum(map(len, needles)) + len(tail)
        if (room := self._length - least) < 0:
            raise UserError(
                f"a prompt needs {least:,} tokens, so a length of {self._length:,} is too short"
            )
        places = self._gaps[np.searchsorted(self._gaps, np.multiply(depths, room), "right") - 1]
        for needle, (start, stop) in zip(
            [*needles, tail], itertools.pairwise([0, *places, room]), strict=True
        ):
            head += self._ids[start:stop] + needle
        return head

    def _frame(self, puzzle: Puzzle) -> tuple[list[int], list[int]]:
        tokenizer = self._tokenizer
        if not self._as_chat:
            head = tokenizer.prefix + tokenizer.encode_plain([puzzle.introduction])[0]
            return head, self._behind(tokenizer.encode_plain, [f"{puzzle.question}\n{puzzle.cue}"])[
                0
            ]
        content = puzzle.introduction + _MARK + puzzle.question
        before, _, after = chat.render(tokenizer, [{"role": "user", "content": content}]).partition(
            _MARK
        )
        tail = self._behind(
            lambda texts: list(map(tokenizer.encode_marked, texts)), [after + puzzle.cue]
        )
        return tokenizer.encode_marked(before), tail[0]

    @staticmethod
    def _behind(
        encode: Callable[[list[str]], list[list[int]]], texts: Sequence[str]
    ) -> list[list[int]]:
        """As in the middle of a text, since some tokenizers add a space at the start of one."""
        anchor, *rows = encode([_ANCHOR + text for text in ["", *texts]])
        return [
            row[len(anchor) :] if row[: len(anchor)] == anchor else encode([text])[0]
            for row, text in zip(rows, texts, strict=True)
        ]
