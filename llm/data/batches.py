"""Packs documents into rows and rows into batches. Batch n depends only on the seed and n."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from llm.data.store import TokenStore
from llm.tokens import Batch, Tokens


class Rows(NamedTuple):
    """One epoch of a source."""

    count: int  # type: ignore[assignment]
    read: Callable[[int, int, np.random.Generator], Batch]
    """From the row's number (padding past `count`), a number for the epoch, and random draws."""


def packed_rows(store: TokenStore, length: int) -> Rows:
    """Each epoch starts the ring elsewhere, so that documents are cut in other places."""
    count = -(-store.tokens // length)
    return Rows(count, lambda row, turn, _: packed_row(store, length, row, turn % store.tokens))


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


def training_batches(
    mixture: Sequence[tuple[Rows, float]],
    batch_size: int,
    seed: int,
    noisy: bool = False,
    own_rows: Sequence[int] | None = None,
) -> grain.MapDataset[Batch]:
    """Endless. Each source supplies its weight's share of the rows, in epochs of its own."""
    sources = [_epochs(rows, [seed, n], noisy) for n, (rows, _) in enumerate(mixture)]
    mixed = grain.MapDataset.mix(sources, [weight for _, weight in mixture])
    return _batched(mixed, batch_size, own_rows)


def validation_batches(
    rows: Rows, batch_size: int, limit: int | None, own_rows: Sequence[int] | None = None
) -> grain.MapDataset[Batch]:
    """All rows, or `limit` batches of rows spread evenly. Padding fills the last batch."""
    count = min(rows.count, batch_size * (limit or sys.maxsize))
    chosen = grain.MapDataset.range(count + -count % batch_size).map(
        lambda n: n * rows.count // count
    )
    read = chosen.map(lambda row: rows.read(row, 0, np.random.default_rng(row)))
    return _batched(read, batch_size, own_rows)


def stacked(rows: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def prefetched(batches: grain.MapDataset) -> grain.DatasetIterator:
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))


def _epochs(rows: Rows, seed: list[int], noisy: bool) -> grain.MapDataset[Batch]:
    def draw(epoch: int) -> int:
        return int(np.random.SeedSequence([*seed, epoch]).generate_state(1, np.uint64)[0])

    def read(index: int, row: int) -> Batch:
        random = np.random.default_rng([*seed, index, 1])
        batch = rows.read(row, draw(index // rows.count), random)

        def with_noise(tokens: Tokens) -> Tokens:
            return tokens._replace(
                noise=random.integers(2**32, size=len(tokens.ids), dtype=np.uint32)
            )

        if not noisy:
            return batch
        source = batch.source and with_noise(batch.source)
        return batch._replace(tokens=with_noise(batch.tokens), source=source)

    return grain.MapDataset.range(rows.count).shuffle(draw(0) >> 32).repeat().map_with_index(read)


def _batched(
    rows: grain.MapDataset[Batch], size: int, own_rows: Sequence[int] | None
) -> grain.MapDataset[Batch]:
    """Only `own_rows` of each batch are read."""

    def batch(number: int) -> Batch:
        return stacked(rows[number * size + row] for row in own_rows or range(size))

    return grain.MapDataset.range(len(rows) // size).map(batch)
