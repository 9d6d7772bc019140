"""Rows of whole conversations, and of replies that share a prompt."""

import bisect
import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from llm.data.batches import Rows
from llm.data.dialogues import Turns
from llm.data.pairs import joined
from llm.data.selection import Selection
from llm.tokens import BRANCHES, Batch, Tokens


class Tree(NamedTuple):
    prompt: Sequence[int]
    replies: Sequence[Sequence[int]]


class Form(NamedTuple):
    """How trees lie in a row."""

    length: int
    shared: bool
    """Whether a prompt stands once for all its replies."""
    read_last: bool = False
    """Whether a reply's last token is an input too. Its place is then the only one marked."""

    def size(self, prompt: Any, replies: Any, count: int) -> Any:
        """From the length of the prompt, and that of `count` replies together."""
        return (prompt - 1) * (1 if self.shared else count) + replies + count * self.read_last

    def row(self, trees: Sequence[Tree]) -> Batch:
        """`extras["reply"]` numbers the row's replies from 0, wherever the weight is 1."""
        ids, segments, positions, targets, marked, numbers = np.zeros((6, self.length), np.int32)
        end = count = 0

        def write(tokens: Sequence[int], segment: int, position: int) -> None:
            nonlocal end
            span = slice(end, end := end + len(tokens))
            ids[span], segments[span] = tokens, segment
            positions[span] = position + np.arange(len(tokens))

        for n, (prompt, replies) in enumerate(trees, 1):
            # Each reply needs the prompt's last token for itself, to predict its first.
            trunk = len(prompt) - 1 if self.shared else 0
            write(prompt[:trunk], n * BRANCHES, 0)
            for branch, reply in enumerate(replies, 1):
                inputs = [*prompt[trunk:], *(reply if self.read_last else reply[:-1])]
                write(inputs, n * BRANCHES + branch, trunk)
                span = slice(end - (1 if self.read_last else len(reply)), end)
                targets[span], marked[span], numbers[span] = reply[span.start - end :], 1, count
                count += 1
        tokens = Tokens(ids, segments, positions)
        return Batch(tokens, targets, np.float32(marked), extras={"reply": numbers})


@dataclasses.dataclass(frozen=True)
class Prompt:
    ids: list[int]
    """Empty for what only fills a batch."""
    turns: Turns
    record: dict[str, Any]


def pack(sizes: Sequence[int], length: int, order: Sequence[int]) -> list[list[int]]:
    """Each in turn goes into the fullest row that has room."""
    rows: list[list[int]] = []
    rooms: list[int] = []
    having: dict[int, list[int]] = {}
    for item in order:
        if (place := bisect.bisect_left(rooms, sizes[item])) == len(rooms):
            row, room = len(rows), length
            rows.append([])
        else:
            row = having[room := rooms[place]].pop()
            if not having[room]:
                del having[room], rooms[place]
        rows[row].append(item)
        if (room := room - sizes[item]) not in having:
            bisect.insort(rooms, room)
        having.setdefault(room, []).append(row)
    return rows


def conversation_rows(examples: Selection, length: int) -> Rows:
    members = _shuffled_rows(examples.sizes[:, 0] - 1, length)

    def read(row: int, *_: object) -> Batch:
        chosen = [examples.parts(n) for n in (members[row] if row < len(members) else [])]
        targets, trained = (joined([each[n][1:] for each in chosen], length).ids for n in (0, 1))
        return Batch(joined([ids[:-1] for ids, _ in chosen], length), targets, np.float32(trained))

    return Rows(len(members), read)


def preference_rows(examples: Selection, form: Form) -> Rows:
    """The chosen replies have the even numbers."""
    prompts, chosen, rejected = examples.sizes.T
    members = _shuffled_rows(form.size(prompts, chosen + rejected, 2), form.length)

    def read(row: int, *_: object) -> Batch:
        pairs = map(examples.parts, members[row] if row < len(members) else [])
        return form.row([Tree(prompt, replies) for prompt, *replies in pairs])

    return Rows(len(members), read)


def prompt_rows(examples: Selection) -> Rows:
    def read(row: int, *_: object) -> Any:
        if row >= len(examples):
            return Prompt([], [], {})
        ids, text = examples.parts(row)
        return Prompt(ids, *json.loads(bytes(text)))

    return Rows(len(examples), read)


def _shuffled_rows(sizes: np.ndarray, length: int) -> list[list[int]]:
    """In a fixed random order: files are often sorted."""
    return pack(sizes.tolist(), length, np.random.default_rng(0).permutation(len(sizes)).tolist())
