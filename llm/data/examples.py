"""Dialogues in a token store.

An example is a header and then two or three documents. The header holds the example's `Fate`, and
a number below 10,000 that depends only on its first question. The documents are:

    replies    the ids; 1 for each that is trained, else 0
    pairs      the prompt; the chosen reply; the rejected one
    prompts    the prompt; the UTF-8 of a JSON list of its turns and its record
"""

import enum
import hashlib
import json
from collections.abc import Iterator

from llm.data.dialogues import Dialogue, Dialogues, Turns, field_of
from llm.data.turns import Reply, Speller
from llm.errors import UserError

LOTS = 10_000


class Fate(enum.IntEnum):
    WHOLE = 0
    CUT = 1
    EMPTY = 2
    TOO_LONG = 3
    IDENTICAL = 4

    @property
    def words(self) -> str:
        return {"CUT": "cut short"}.get(self.name, self.name.lower().replace("_", " "))


type Example = tuple[Fate, list[list[int]]]


def parts_of(wanted: Dialogues) -> int:
    return 3 if wanted.kind.endswith("pairs") else 2


def documents(dialogue: Dialogue, wanted: Dialogues, speller: Speller) -> Iterator[list[int]]:
    question = next((t["content"] for t in dialogue.sides[0] if t["role"] == "user"), "")
    lot = int.from_bytes(hashlib.sha256(question.strip().encode()).digest()[:8]) % LOTS
    for fate, parts in examples(dialogue, wanted, speller):
        yield [fate, lot]
        yield from parts if fate <= Fate.CUT else [[0]] * parts_of(wanted)


def examples(dialogue: Dialogue, wanted: Dialogues, speller: Speller) -> list[Example]:
    if dialogue.is_chat and not speller.template:
        raise UserError(
            f"{dialogue.place}: a conversation needs a template; set objective.chat: true"
        )
    if not any(t["content"].strip() for t in dialogue.sides[0] if t["role"] == "user"):
        return [(Fate.EMPTY, [])]
    make = {"replies": _replies, "prompts": _prompt}.get(wanted.kind, _pair)
    try:
        return make(dialogue, wanted, speller)
    except UserError as error:
        raise UserError(f"{dialogue.place}: {error}") from None


def _replies(dialogue: Dialogue, wanted: Dialogues, speller: Speller) -> list[Example]:
    """One example, unless the template rewrites earlier turns. Then each reply has its own."""
    (turns,), found = dialogue.sides, list[tuple[list[int], list[int]]]()
    fate = Fate.WHOLE
    for n, turn in list(enumerate(turns))[max(1, dialogue.start) :]:
        if not _is_reply(turn) or turn.get("weight") == 0:
            continue
        ids, start, end, _ = _reply(speller, turns[: n + 1], dialogue.tools)
        fate = Fate.CUT if end > wanted.length else fate
        if start >= wanted.length:
            break
        end = min(end, wanted.length)
        goes_on = found and ids[:start][: len(found[-1][0])] == found[-1][0]
        trained = found.pop()[1] if goes_on else []
        found.append((ids[:end], trained + [0] * (start - len(trained)) + [1] * (end - start)))
        if fate:
            break
    if not found:
        return [(Fate.TOO_LONG if fate else Fate.EMPTY, [])]
    return [(fate if each is found[-1] else Fate.WHOLE, list(each)) for each in found]


def _pair(dialogue: Dialogue, wanted: Dialogues, speller: Speller) -> list[Example]:
    if not all(_is_reply(side[-1]) for side in dialogue.sides):
        return [(Fate.EMPTY, [])]
    replies = [_reply(speller, side, dialogue.tools) for side in dialogue.sides]
    start = min(reply.start for reply in replies)
    # A reward model reads the whole text, as it will in other libraries.
    chosen, rejected = (r.ids[start : r.end if wanted.kind == "pairs" else None] for r in replies)
    if not start:  # the prompt has merged into the reply's first token
        return [(Fate.EMPTY, [])]
    if chosen == rejected:
        return [(Fate.IDENTICAL, [])]
    if start + max(len(chosen), len(rejected)) > wanted.length:
        return [(Fate.TOO_LONG, [])]
    return [(Fate.WHOLE, [replies[0].ids[:start], chosen, rejected])]


def _prompt(dialogue: Dialogue, wanted: Dialogues, speller: Speller) -> list[Example]:
    if len(ids := speller.prompt(dialogue.sides[0], dialogue.tools)) > wanted.length:
        return [(Fate.TOO_LONG, [])]
    answers = {name: field_of(dialogue.record, name) for name, _ in wanted.answers}
    kept = [dialogue.sides[0], dialogue.record if wanted.whole_records else answers]
    text = json.dumps(kept, ensure_ascii=False, default=str)
    return [(Fate.WHOLE, [ids, list(text.encode(errors="surrogatepass"))])]


def _reply(speller: Speller, turns: Turns, tools: object) -> Reply:
    reply, last = speller.reply(turns, tools), turns[-1]
    lost = "".join(last["content"].split()) not in "".join(reply.text.split())
    if last.get("tool_calls"):
        without = {key: value for key, value in last.items() if key != "tool_calls"}
        lost = speller.reply([*turns[:-1], without], tools).ids == reply.ids
    if lost:
        raise UserError(
            "the chat template leaves out part of this reply, such as reasoning or a tool call; "
            "set objective.chat_template to one that keeps it"
        )
    return reply


def _is_reply(turn: dict) -> bool:
    return turn["role"] == "assistant" and bool(turn["content"].strip() or turn.get("tool_calls"))
