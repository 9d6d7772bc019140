"""Packs documents into rows and rows into batches. Batch n depends only on the seed and n."""

import functools
import sys
from collections.abc import Sequence

import grain
import jax
import numpy as np

from llm.data.store import TokenStore
from llm.tokens import Batch, Tokens


def packed_row(store: TokenStore, length: int, row: int, turn: int = 0) -> Batch:
    """Row `row` of the store, read as a ring from token `turn`.

    Over all rows each token is an input once, so every target of every document counts once.
    Rows past the ring's end are padding.
    """
    places = row * length + np.arange(length + 1)
    ids, starts = store.read((places + turn) % store.tokens)
    real = places[:-1] < store.tokens
    begins = np.append(True, starts[1:-1])
    index = np.arange(length)
    positions = index - np.maximum.accumulate(index * begins)
    tokens = Tokens(*((x * real).astype(np.int32) for x in (ids[:-1], begins.cumsum(), positions)))
    return Batch(tokens, ids[1:], (real & ~starts[1:]).astype(np.float32))


def row_count(store: TokenStore, length: int) -> int:
    return -(-store.tokens // length)


def training_batches(
    mixture: Sequence[tuple[TokenStore, float]], batch_size: int, length: int, seed: int
) -> grain.MapDataset[Batch]:
    """Endless. Each source supplies its weight's share of the rows, in epochs of its own."""
    sources = [_epochs(store, length, [seed, n]) for n, (store, _) in enumerate(mixture)]
    rows = grain.MapDataset.mix(sources, [weight for _, weight in mixture])
    return rows.batch(batch_size, drop_remainder=True, batch_fn=_stack)


def validation_batches(
    store: TokenStore, batch_size: int, length: int, limit: int | None
) -> grain.MapDataset[Batch]:
    """All rows, or `limit` batches of rows spread evenly. Padding fills the last batch."""
    total = row_count(store, length)
    count = min(total, batch_size * (limit or sys.maxsize))
    rows = grain.MapDataset.range(count + -count % batch_size)
    rows = rows.map(lambda n: packed_row(store, length, n * total // count))
    return rows.batch(batch_size, batch_fn=_stack)


def prefetched(batches: grain.MapDataset) -> grain.DatasetIterator:
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))


def _epochs(store: TokenStore, length: int, seed: list[int]) -> grain.MapDataset[Batch]:
    rows = row_count(store, length)

    @functools.lru_cache(maxsize=2)
    def draw(epoch: int) -> int:
        return int(np.random.SeedSequence([*seed, epoch]).generate_state(1, np.uint64)[0])

    def read(index: int, row: int) -> Batch:
        # Each epoch starts the ring elsewhere, so that documents are cut in other places.
        return packed_row(store, length, row, turn=draw(index // rows) % store.tokens)

    return grain.MapDataset.range(rows).shuffle(draw(0) >> 32).repeat().map_with_index(read)


def _stack(rows: Sequence[Batch]) -> Batch:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
