"""Turns new tokens into text as they come, in whole characters, up to a stop string."""

import os
from collections.abc import Container, Sequence

from llm.data.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what part of a character decodes to
_CONTEXT = 16


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        ids: Container[int],
        strings: Sequence[str],
    ) -> None:
        """It ends at any of `ids` and `strings`."""
        self._decode, self._stop_ids, self._stop_strings = tokenizer.decode, ids, strings
        # Tokens are decoded behind earlier ones, since alone a first word can lose its space.
        tails = (list(prompt[-size:]) for size in range(_CONTEXT, _CONTEXT + 4))
        whole = (tail for tail in tails if not self._decode(tail).startswith(_BROKEN))
        self._context, self._pending = next(whole, list(prompt)), list[int]()
        self._given = 0
        self.text, self.ids, self.stopped = "", list[int](), False

    def add(self, ids: Sequence[int], last: bool) -> str:
        """The text that has become certain."""
        for token in ids:
            if self.stopped:
                break
            self.ids.append(token)
            self.stopped = token in self._stop_ids
            if not self.stopped:
                self._pending.append(token)
            self._spell(self.stopped)
        if last:
            self._spell(True)
        held = 0 if last or self.stopped else self._held()
        start, self._given = self._given, len(self.text) - held
        return self.text[start : self._given]

    def _spell(self, even_if_broken: bool) -> None:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        if after.endswith(_BROKEN) and not even_if_broken:
            return
        new = after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071
        if after.endswith(_BROKEN) and not after.startswith(before):
            new = self._decode(self._pending)  # some decoders spoil a whole run of bytes
        self._context = (
            self._pending if self._decode(self._pending) else self._context + self._pending
        )
        self._pending, known = [], len(self.text)
        self.text += new
        found = (self.text.find(stop, max(0, known - len(stop))) for stop in self._stop_strings)
        if (cut := min((place for place in found if place >= 0), default=None)) is not None:
            self.text, self.stopped = self.text[:cut], True

    def _held(self) -> int:
        """The length of the longest ending that may become a stop string."""
        starts = (stop[:size] for stop in self._stop_strings for size in range(1, len(stop)))
        return max((len(start) for start in starts if self.text.endswith(start)), default=0)
