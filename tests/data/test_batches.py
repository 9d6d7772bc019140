import collections
import itertools
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.data import encoding, store
from llm.data.batches import packed_row, packed_rows, training_batches, validation_batches
from llm.data.readers import File
from llm.data.store import open_store
from llm.data.teamwork import divide
from llm.data.tokenizer import JsonTokenizer
from llm.errors import UserError
from tests.support import number_tokenizer, write_jsonl

NUMBERS = number_tokenizer(200)


def store_of(folder, ids, tokenizer=NUMBERS):
    np.save(folder / "ids.npy", np.array(ids))
    return open_store([File(folder / "ids.npy")], tokenizer)


def contents(store):
    return store.read(np.arange(store.tokens))[0].tolist()


def pairs(batch):
    scored = batch.weights > 0
    return list(zip(batch.tokens.ids[scored].tolist(), batch.targets[scored].tolist(), strict=True))


def test_wide_ids_survive_across_shards_and_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SHARD_TOKENS", 4)
    monkeypatch.setattr(encoding, "CHUNK_LENGTH", 3)
    ids = [65535, 65536, 2, 128000, 7, 2, 2, 9, 128000]
    built = store_of(tmp_path, ids, number_tokenizer(128001))
    assert (contents(built), built.starts.tolist()) == (ids, [0, 3, 6, 7])
    assert len(list(built.folder.glob("tokens-*.bin"))) == 3


def test_a_store_is_reused_until_its_inputs_change(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["w5 w6"])
    first = open_store([File(path)], NUMBERS)
    built = (first.folder / "index.json").stat().st_mtime_ns
    assert (open_store([File(path)], NUMBERS).folder / "index.json").stat().st_mtime_ns == built

    swapped = JsonTokenizer(NUMBERS.content.replace(b'"w5"', b'"?"').replace(b'"w9"', b'"w5"'))
    assert contents(open_store([File(path)], swapped)) == [9, 6, 2]

    before = path.stat()
    write_jsonl(path, ["w7 w8"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(open_store([File(path)], NUMBERS)) == [7, 8, 2]
    assert contents(first) == [5, 6, 2]

    os.truncate(first.folder / "tokens-00000.bin", 2)
    assert contents(open_store([File(path)], NUMBERS)) == [7, 8, 2]


@pytest.mark.parametrize(
    ("ids", "cause"), [([3, 200], "id 200 at index 1"), ([-1], "id -1"), ([2, 2], "no text")]
)
def test_unusable_ids(tmp_path, ids, cause):
    with pytest.raises(UserError, match=cause):
        store_of(tmp_path, ids)


def test_no_target_crosses_documents(tmp_path):
    row = packed_row(store_of(tmp_path, [[5, 6, 7], [8, 9, 10]]), 8, 0)
    assert pairs(row) == [(5, 6), (6, 7), (8, 9), (9, 10)]
    assert row.tokens.segments.tolist() == [1, 1, 1, 2, 2, 2, 0, 0]
    assert row.tokens.positions.tolist() == [0, 1, 2, 0, 1, 2, 0, 0]


def test_the_end_token_is_a_target_and_padding_is_not(tmp_path):
    row = packed_row(store_of(tmp_path, [6, 7, 8, 2]), 5, 0)
    assert row.weights.tolist() == [1, 1, 1, 0, 0]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.integers(1, 9), st.integers(0, 99))
def test_each_epoch_holds_every_target_once(tmp_path_factory, sizes, length, seed):
    fresh = itertools.count(3)
    documents = [[*itertools.islice(fresh, size), 2] for size in sizes]
    expected = sorted(pair for document in documents for pair in itertools.pairwise(document))
    built = store_of(tmp_path_factory.mktemp("ids"), np.concatenate(documents))
    rows = packed_rows(built, length)
    epochs = training_batches([(rows, 1.0)], rows.count, seed)
    assert sorted(pairs(epochs[0])) == sorted(pairs(epochs[5])) == expected
    held_out = validation_batches(rows, 4, None)
    assert sorted(pair for batch in held_out for pair in pairs(batch)) == expected


def test_batch_n_depends_only_on_the_seed_and_n(tmp_path):
    mixture = [
        (packed_rows(store_of(tmp_path, range(3, 35)), 4), 1.0)
    ]  # 8 rows, so an epoch is 2 batches

    def fresh(seed):
        return training_batches(mixture, 4, seed)

    unbroken = [pairs(batch) for batch in fresh(0)[:6]]
    assert [pairs(fresh(0)[n]) for n in (5, 2, 3, 4)] == [unbroken[n] for n in (5, 2, 3, 4)]
    assert unbroken[0] != unbroken[2]
    assert unbroken[0] != pairs(fresh(1)[0])


def test_sources_are_mixed_by_weight(tmp_path):
    small, large = (packed_rows(store_of(tmp_path, ids), 4) for ids in ([5] * 8, [6] * 800))
    batch = training_batches([(small, 0.75), (large, 0.25)], 400, 0)[3]
    assert collections.Counter(batch.tokens.ids[:, 0].tolist()) == {5: 300, 6: 100}


def test_limited_validation_is_spread_over_the_data(tmp_path):
    (batch,) = validation_batches(packed_rows(store_of(tmp_path, range(3, 163)), 4), 4, 1)
    assert batch.tokens.ids[:, 0].tolist() == [3, 43, 83, 123]


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=30), st.integers(1, 9))
def test_hosts_divide_the_files_evenly_and_in_order(sizes, hosts):
    stretches = divide(range(len(sizes)), sizes, hosts)
    assert [n for _, members in stretches for n in members] == list(range(len(sizes)))
    loads = np.zeros(hosts)
    for team, members in stretches:
        loads[team] += sum(sizes[n] for n in members) / len(team)
    # An even share at most of its own files, and of the shared file on either side.
    assert loads.max() <= 3 * (sum(sizes) + len(sizes)) / hosts
