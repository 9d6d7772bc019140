"""Rows that hide part of a text: single tokens for an encoder, spans for an encoder-decoder."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from llm.data.batches import Rows, packed_rows
from llm.data.pairs import sequence_row
from llm.data.store import TokenStore
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.tokens import Batch

SENTINELS = tuple(f"<extra_id_{n}>" for n in range(100))


def masked_rows(store: TokenStore, length: int, tokenizer: Tokenizer, rate: float) -> Rows:
    """Of the tokens to predict, 80% are shown as the mask, 10% as any token and 10% as they are."""
    if tokenizer.mask_token is None:
        raise UserError("masked_lm needs a tokenizer with [MASK] or <mask>; have one trained")
    plain, mask = packed_rows(store, length), tokenizer.id_of(tokenizer.mask_token)
    slots, vocabulary = masked_slots(length, rate), np.asarray(tokenizer.ids)

    def read(row: int, turn: int, random: np.random.Generator) -> Batch:
        tokens = plain.read(row, turn, random).tokens
        ids = tokens.ids
        # A stretch from the middle of a document is framed as every input will be later.
        ids[: len(tokenizer.prefix)] = tokenizer.prefix
        ids[length - len(tokenizer.ending) :] = tokenizer.ending
        words = np.flatnonzero((tokens.segments != 0) & ~np.isin(ids, tokenizer.frame))
        chosen = random.permutation(words)[: max(1, round(rate * len(words)))]
        picks = np.pad(chosen, (0, slots - len(chosen))).astype(np.int32)
        targets, fate = ids[picks], random.random(len(chosen))
        ids[chosen] = np.where(fate < 0.9, random.choice(vocabulary, len(chosen)), ids[chosen])
        ids[chosen[fate < 0.8]] = mask
        return Batch(tokens, targets, np.float32(np.arange(slots) < len(chosen)), picks=picks)

    _check_length(length)
    return Rows(plain.count, read)


def masked_slots(length: int, rate: float) -> int:
    return math.ceil(rate * length)


class Spans(NamedTuple):
    rate: float
    mean_length: float

    def room(self, length: int, documents: float) -> int:
        """For the targets of a row with so many documents on average, each of which costs a few."""
        room = math.ceil(
            length * self.rate * (1 + 1 / self.mean_length) + 3 * (2 + 1.5 * documents)
        )
        return min(length, room + -room % 8)

    def cut(
        self, ids: list[int], sentinels: list[int], random: np.random.Generator
    ) -> tuple[list[int], list[int]]:
        """The text with a sentinel for each span, and the spans each behind its sentinel."""
        hidden = min(max(1, round(self.rate * len(ids))), len(ids) - 1)
        shown = len(ids) - hidden
        count = min(max(1, round(hidden / self.mean_length)), shown, len(sentinels))

        def parts(total: int, number: int) -> np.ndarray:
            cuts = np.sort(random.choice(total - 1, number - 1, replace=False)) + 1
            return np.diff([0, *cuts, total])

        # Only the gaps between spans need a token, so a span may begin or end the text.
        gaps = parts(shown + 2, count + 1)
        gaps[[0, -1]] -= 1
        rest, source, target = iter(ids), [], []
        for sentinel, gap, span in zip(sentinels, gaps, parts(hidden, count), strict=False):
            source += [*itertools.islice(rest, gap), sentinel]
            target += [sentinel, *itertools.islice(rest, span)]
        return [*source, *rest], target


def span_rows(
    store: TokenStore, length: int, tokenizer: Tokenizer, spans: Spans, start_id: int
) -> Rows:
    """Each document in a row is corrupted alone."""
    sentinels = [found for name in SENTINELS if (found := tokenizer.id_of(name)) is not None]
    if not sentinels:
        raise UserError(f"span corruption needs a tokenizer with {SENTINELS[0]}; have one trained")
    _check_length(length)
    plain = packed_rows(store, length - len(tokenizer.frame))
    # Documents that find no room for their targets are left out.
    lengths = length, spans.room(length, length * len(store.starts) / store.tokens)

    def read(row: int, turn: int, random: np.random.Generator) -> Batch:
        tokens = plain.read(row, turn, random).tokens
        words = ~np.isin(tokens.ids, tokenizer.frame)
        examples, used = [], np.zeros(2, int)
        for segment in range(1, tokens.segments.max() + 1):
            if len(ids := tokens.ids[words & (tokens.segments == segment)].tolist()) > 1:
                source, target = spans.cut(ids, sentinels, random)
                example = tokenizer.prefix + source + tokenizer.ending, target + tokenizer.ending
                if (used + (sizes := [len(side) for side in example]) <= lengths).all():
                    examples.append(example)
                    used += sizes
        return sequence_row(examples, lengths, start_id)

    return Rows(plain.count, read)


def _check_length(length: int) -> None:
    if length < 8:
        raise UserError(f"train.seq_len ({length}) leaves nothing to hide; use 8 or more")
