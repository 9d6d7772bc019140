"""Rows of whole examples: a source with its target, or a text with its label.

In a store, example n is documents 2n and 2n + 1.
"""

import logging
from collections.abc import Sequence

import numpy as np

from llm.data.batches import Rows
from llm.data.store import TokenStore
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.tokens import Batch, Tokens, truncated

log = logging.getLogger(__name__)


def pair_rows(
    store: TokenStore, lengths: tuple[int, int], tokenizer: Tokenizer, start_id: int
) -> Rows:
    skipped = len(tokenizer.prefix)  # the decoder has a start token of its own
    sizes = store.document_lengths().reshape(-1, 2) - [0, skipped]
    fitting = np.flatnonzero((sizes <= lengths).all(-1))
    if not len(fitting):
        raise UserError(
            f"no pair fits in {lengths[0]} and {lengths[1]} tokens; raise train.seq_len"
        )
    if dropped := len(sizes) - len(fitting):
        log.warning("left out %d of %d pairs, which are longer than a row", dropped, len(sizes))
    rows = _pack(fitting, sizes, lengths)

    def read(row: int, *_: object) -> Batch:
        members = rows[row].tolist() if row < len(rows) else []
        examples = [(store.document(2 * n), store.document(2 * n + 1)[skipped:]) for n in members]
        return sequence_row(examples, lengths, start_id)

    return Rows(len(rows), read)


def labelled_rows(store: TokenStore, length: int) -> Rows:
    """A label is predicted from the first token of its text. A long text loses its end."""
    sizes = store.document_lengths().reshape(-1, 2)
    if long := np.count_nonzero(sizes[:, 0] > length):
        log.warning("cut %d of %d texts to %d tokens", long, len(sizes), length)
    slots = label_slots(length)
    rows = _pack(np.arange(len(sizes)), sizes.clip(max=length), (length, slots))

    def read(row: int, *_: object) -> Batch:
        members = rows[row].tolist() if row < len(rows) else []
        texts = [store.document(2 * n) for n in members]
        tokens = joined([truncated(ids, length) for ids in texts], length)
        labels = joined([store.document(2 * n + 1) for n in members], slots)
        firsts = np.flatnonzero((tokens.positions == 0) & (tokens.segments != 0))
        picks = np.pad(firsts, (0, slots - len(firsts))).astype(np.int32)
        return Batch(tokens, labels.ids, np.float32(labels.segments != 0), picks=picks)

    return Rows(len(rows), read)


def label_slots(length: int) -> int:
    return min(length, 64)


def sequence_row(
    examples: Sequence[tuple[list[int], list[int]]], lengths: tuple[int, int], start_id: int
) -> Batch:
    source = joined([source for source, _ in examples], lengths[0])
    targets = joined([target for _, target in examples], lengths[1])
    inputs = np.where(targets.positions == 0, start_id, np.roll(targets.ids, 1))
    weights = np.float32(targets.segments != 0)
    return Batch(targets._replace(ids=inputs), targets.ids, weights, source)


def joined(documents: Sequence[list[int]], length: int) -> Tokens:
    row, start = np.zeros((3, length), np.int32), 0
    for segment, ids in enumerate(documents, 1):
        row[:, start : start + len(ids)] = ids, [segment] * len(ids), range(len(ids))
        start += len(ids)
    return Tokens(*row)


def _pack(examples: np.ndarray, sizes: np.ndarray, lengths: tuple[int, int]) -> list[np.ndarray]:
    """Fills one row after another, in a fixed random order: files are often sorted."""
    order = np.random.default_rng(0).permutation(examples)
    ends = [np.append(0, side.cumsum()) for side in sizes[order].T]
    rows, start = [], 0
    while start < len(order):
        reach = zip(ends, lengths, strict=True)
        stop = min(int(end.searchsorted(end[start] + room, "right")) - 1 for end, room in reach)
        rows.append(order[start:stop])
        start = stop
    return rows
