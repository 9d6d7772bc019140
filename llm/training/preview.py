"""One row of a run's dialogues, as training will see it."""

import itertools
import json
from typing import Any

from llm.data.dialogues import read_dialogues
from llm.data.examples import Fate, examples
from llm.data.turns import Speller
from llm.errors import UserError
from llm.objectives.base import OnDialogues
from llm.training import corpus, job
from llm.training.config import RunConfig


def row_of(config: RunConfig, number: int) -> dict[str, Any]:
    """Rows are counted from 1. No other row is tokenized."""
    if not isinstance(objective := config.objective, OnDialogues):
        raise UserError(f"objective {objective.type} reads no conversations, pairs or prompts")
    files, resumed = corpus.files_of(config), job.latest(config)
    tokenizer = corpus.tokenizer_of(config, files, job.origin_of(config, resumed), bool(resumed))
    wanted = objective.columns(config.train.seq_len)
    rows = (each for file in files.train for each in read_dialogues(file.path, wanted))
    if not (dialogue := next(itertools.islice(rows, number - 1, None), None)):
        raise UserError(f"the training files have fewer than {number} rows")
    found = examples(dialogue, wanted, Speller(tokenizer, wanted.plain))
    sequences: list[tuple] = []
    for _, parts in filter(lambda example: example[1], found):
        if wanted.kind == "replies":
            sequences += [("conversation", *parts)]
        elif wanted.kind == "prompts":
            sequences += [("prompt", parts[0], [0] * len(parts[0]))]
        else:
            for name, reply in zip(("chosen", "rejected"), parts[1:], strict=True):
                sequences += [(name, parts[0] + reply, [0] * len(parts[0]) + [1] * len(reply))]

    return {
        "place": dialogue.place,
        "fate": found[-1][0].name.lower(),
        "sequences": [
            {
                "name": name,
                "ids": ids,
                "tokens": [*map(tokenizer.spelling, ids)],
                "trained": [*map(bool, marks)],
            }
            for name, ids, marks in sequences
        ],
    }


def as_text(row: dict[str, Any], colour: bool) -> str:
    """A line for each run of tokens that are trained, or are not."""
    fate = Fate[row["fate"].upper()]
    lines = [f"{row['place']}: {'left out, ' * (fate > Fate.CUT)}{fate.words}"]
    for each in row["sequences"]:
        lines += [f"\n{each['name']}: {len(each['ids'])} tokens, {sum(each['trained'])} trained"]
        pairs = zip(each["tokens"], each["trained"], strict=True)
        for trained, run in itertools.groupby(pairs, lambda pair: pair[1]):
            text = "|".join(json.dumps(token, ensure_ascii=False)[1:-1] for token, _ in run)
            text = f"\x1b[1;32m{text}\x1b[0m" if trained and colour else text
            lines += [f"  {'trained' if trained else 'read':8}{text}"]
    return "\n".join(lines)
