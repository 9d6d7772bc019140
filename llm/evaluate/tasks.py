"""The retrieval tasks. Each is a filler, and a way to make up a puzzle for a depth."""

import functools
import itertools
import math
import re
import string
import textwrap
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from llm.data.formats import checked_text, records
from llm.data.readers import File, pieces
from llm.data.text import naming
from llm.errors import UserError
from llm.evaluate.haystack import Puzzle

type Filler = Callable[[Random], Iterator[str]]

_ADJECTIVES = """amber ancient bitter bold brave bright broken calm clever copper crooked curious
damp distant dusty eager early faint famous fierce gentle golden heavy hidden hollow humble idle
jolly kind lively lonely loyal merry mild narrow nimble noble pale patient plain proud quiet rapid
rough rusty silent slender smooth sturdy swift tender tidy wild wooden""".split()  # noqa: SIM905
_NOUNS = """anchor baker barrel basket beacon bridge cabin candle captain cellar chimney compass
cottage donkey engine falcon farmer ferry fiddle garden hammer harbour heron kettle ladder lantern
meadow miller mirror orchard otter painter pebble pilot quarry rabbit ribbon saddle sailor shepherd
sparrow tailor thimble tower traveller valley wagon walnut weaver willow window""".split()  # noqa: SIM905
_VERBS = "passed watched followed found remembered described praised avoided".split()  # noqa: SIM905
_TIMES = "At dawn|By noon|That evening|In winter|A week later|After the rain|Long ago".split("|")  # noqa: SIM905
_NOISE = " The tide comes in.", " The tide goes out.", " The wind is mild.", " The day goes on."


class Task(NamedTuple):
    puzzle: Callable[[Random, float, int], Puzzle]
    """From a depth and the prompt's length."""
    filler: Filler | None
    """None stands for prose."""
    has_depth: bool = True


def noise(_: Random) -> Iterator[str]:
    return itertools.cycle(_NOISE)


def made_up_prose(random: Random) -> Iterator[str]:
    while True:
        a, b = (f"{random.choice(_ADJECTIVES)} {random.choice(_NOUNS)}" for _ in range(2))
        yield f" {random.choice(_TIMES)} the {a} {random.choice(_VERBS)} the {b}."


def prose_of(files: Sequence[File]) -> Filler:
    """Its sentences, from the start, and round again if they run out."""

    def sentences() -> Iterator[str]:
        for piece in itertools.chain.from_iterable(map(pieces, files)):
            for sentence in re.split(r"(?<=[.!?])\s", " ".join(piece.text.split())):
                yield from (f" {part}" for part in textwrap.wrap(sentence, 400))

    return lambda _: itertools.cycle(sentences())


def _name(random: Random, sought: bool = True) -> str:
    """Names that are sought and names in the filler are two interleaved halves of one set."""
    first = random.randrange(len(_ADJECTIVES))
    return f"{_ADJECTIVES[first]}-{random.choice(_NOUNS[(first + sought) % 2 :: 2])}"


def _number(random: Random) -> str:
    return str(random.randrange(10**6, 10**7))


def _uuid(random: Random, sought: bool = True) -> str:
    return str(uuid.UUID(int=random.getrandbits(128), version=4))


def _letters(random: Random, alphabet: str, size: int) -> str:
    return "".join(random.choices(alphabet, k=size))


def _distinct(make: Callable[[], str], count: int) -> list[str]:
    found: dict[str, None] = {}
    while len(found) < count:
        found[make()] = None
    return list(found)


def _passkey(random: Random, depth: float, _: int) -> Puzzle:
    key = str(random.randrange(10**4, 10**5))
    return Puzzle(
        "A pass key is hidden in the text below. Find it and remember it, for you will be asked.\n",
        [(depth, f" The pass key is {key}. Keep it in mind: the pass key is {key}.")],
        "\nWhat is the pass key?",
        "The pass key is",
        [key],
    )


def _needles(
    filler: Filler | str | None,
    key: Callable[..., str] = _name,
    value: Callable[[Random], str] = _number,
    keys: int = 1,
    values: int = 1,
    asked: int = 1,
) -> Task:
    """There are `values` needles for each of `keys` keys. A filler of "needles" is all decoys."""

    def decoys(random: Random) -> Iterator[str]:
        while True:
            yield sentence(key(random, sought=False), value(random))

    def sentence(key: str, value: str) -> str:
        return f" {'A' if values > 1 else 'The'} secret code for {key} is {value}."

    def puzzle(random: Random, depth: float, _: int) -> Puzzle:
        names = _distinct(functools.partial(key, random), keys)
        pairs = [(name, value(random)) for name in names for _ in range(values)]
        depths = [depth if single else random.random(), *(random.random() for _ in pairs[1:])]
        sought = " and ".join(names[:asked])
        what = f"secret code{'' if single else 's'} for {sought}"
        return Puzzle(
            "Secret codes are hidden in the text below. Remember them, for you will be asked.\n",
            [(place, sentence(*pair)) for place, pair in zip(depths, pairs, strict=True)],
            f"\nWhat is the {what}?" if single else f"\nWhat are all the {what}?",
            f"The {what} {'is' if single else 'are'}",
            [code for _, code in pairs[: asked * values]],
        )

    single = asked * values == 1
    return Task(puzzle, decoys if isinstance(filler, str) else filler, single)


def _key_value(random: Random, depth: float, _: int) -> Puzzle:
    key, value = _uuid(random), _uuid(random)
    return Puzzle(
        "Find the value of the key that is named after this JSON object.\n{",
        [(depth, f'\n "{key}": "{value}",')],
        f'\n}}\nWhat is the value of the key "{key}"?',
        f'The value of "{key}" is',
        [value],
    )


def _pairs(random: Random) -> Iterator[str]:
    while True:
        yield f'\n "{_uuid(random)}": "{_uuid(random)}",'


def _variables(random: Random, *_: float) -> Puzzle:
    names = _distinct(lambda: _letters(random, string.ascii_uppercase, 5), 5)
    value, depths = random.randrange(10**4, 10**5), sorted(random.random() for _ in names)
    steps = [f" Let {name} = {source}." for source, name in itertools.pairwise([value, *names])]
    return Puzzle(
        "Variables are assigned in the text below. Follow their values.\n",
        list(zip(depths, steps, strict=True)),
        f"\nWhich variables hold the value {value}?",
        f"The 5 variables that hold the value {value} are",
        names,
    )


def _word(random: Random) -> str:
    return "".join(random.choice("bdfgklmnprstvz") + random.choice("aeiou") for _ in range(4))


def _rare_words(random: Random) -> Iterator[str]:
    while True:
        words = [f" {_word(random)}," for _ in range(200)] * 3
        yield from random.sample(words, len(words))


def _most_frequent(
    random: Random, counts: Sequence[int], asked: int, mark: str, note: str
) -> Puzzle:
    words = _distinct(functools.partial(_word, random), len(counts))
    return Puzzle(
        f"Some words of the list below come more often than others.{note}\n",
        [
            (random.random(), f" {w}{mark}")
            for w, n in zip(words, counts, strict=True)
            for _ in range(n)
        ],
        f"\nWhich {asked} words come most often in the list?",
        f"The {asked} most frequent words are",
        words[:asked],
    )


def _common_words(random: Random, _: float, length: int) -> Puzzle:
    return _most_frequent(random, [30 if length >= 4096 else 10] * 10, 10, ",", "")


def _frequent_words(random: Random, _: float, length: int) -> Puzzle:
    """The counts follow Zipf's law with exponent 2. The filler's dots have the first rank."""
    top = length / 4 / (math.pi**2 / 6)
    counts = [int(top / rank**2) for rank in range(2, max(6, math.isqrt(int(top)) + 1))]
    return _most_frequent(random, counts, 3, "", " Ignore the dots.")


TASKS = {
    "passkey": Task(_passkey, noise),
    "needle": _needles(None),
    "key_value": Task(_key_value, _pairs),
    "single_1": _needles(noise),
    "single_2": _needles(None),
    "single_3": _needles(None, value=_uuid),
    "multikey_1": _needles(None, keys=4),
    "multikey_2": _needles("needles"),
    "multikey_3": _needles("needles", _uuid, _uuid),
    "multivalue": _needles(None, values=4),
    "multiquery": _needles(None, keys=4, asked=4),
    "variables": Task(_variables, noise, False),
    "common_words": Task(_common_words, _rare_words, False),
    "frequent_words": Task(_frequent_words, lambda _: itertools.repeat(" ..."), False),
}
RULER = tuple(TASKS)[3:]


def questions(path: Path) -> Task:
    """Of records with a question, an answer or a list of them, and the context that holds it.

    Every other context is asked about, and the rest are the filler.
    """
    by_context: dict[str, list[tuple[str, list[str]]]] = {}
    with naming(path):
        for place, (question, answer, context) in records(path, ("question", "answer", "context")):
            answers = answer if isinstance(answer, list) else [answer]
            answers = [str(each) if type(each) in (int, float) else each for each in answers]
            texts = [question, context, *answers]
            if not answers or not all(isinstance(text, str) and text.strip() for text in texts):
                raise UserError(f"{place}: a question, an answer and a context must each be text")
            checked_text("".join(texts), "the record", place)
            asked = question.strip(), [each.strip() for each in answers]
            by_context.setdefault(f"\n\nDocument: {context.strip()}", []).append(asked)
    if len(contexts := list(by_context)) < 2:
        raise UserError(f"{path}: questions need at least two different contexts")

    def puzzle(random: Random, depth: float, _: int) -> Puzzle:
        question, answers = random.choice(by_context[context := random.choice(contexts[::2])])
        introduction = "Answer the question at the end from these documents, in a few words."
        return Puzzle(
            introduction, [(depth, context)], f"\n\nQuestion: {question}", "Answer:", answers, True
        )

    others = contexts[1::2]
    return Task(puzzle, lambda random: itertools.cycle(random.sample(others, len(others))))
