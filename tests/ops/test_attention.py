import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from llm.errors import UserError
from llm.ops.attention import attend_with, attention, blocks, blockwise, cudnn, reference
from llm.ops.attention.branches import InTwoPasses
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.positions import SlopeBias, TableBias
from tests.support import assert_trees_close

small_blocks = functools.partial(blockwise.attend, block=4)
PLAIN = Scoring(0.3)
SCORINGS = [
    PLAIN,
    Scoring(0.3, cap=0.7),
    Scoring(0.3, bias=SlopeBias.alibi(4)),
    Scoring(0.3, cap=2.0, bias=TableBias(np.float32(np.cos(np.arange(28)).reshape(7, 4)))),
]


def inputs(random, rows, queries, keys, heads=4, kv_heads=2):
    shapes = [(rows, queries, heads, 8), (rows, keys, kv_heads, 8), (rows, keys, kv_heads, 8)]
    return [np.float32(random.normal(size=shape)) for shape in shapes]


def by_hand(q, k, v, mask, scoring):
    output = np.zeros(q.shape)
    for b, t, n in np.ndindex(q.shape[:3]):
        place = t + (0 if mask.offsets is None else mask.offsets[b])
        seen = [
            s
            for s in range(k.shape[1])
            if mask.key_segments[b, s] == mask.query_segments[b, t] != 0
            and (s <= place or not mask.causal)
            and abs(place - s) < (mask.window or np.inf)
        ]
        shared = n * k.shape[2] // q.shape[2]
        if seen:
            logits = k[b, seen, shared] @ q[b, t, n] * scoring.scale
            if scoring.cap:
                logits = scoring.cap * np.tanh(logits / scoring.cap)
            if isinstance(scoring.bias, SlopeBias):
                logits -= abs(place - np.array(seen)) / 4 ** (n + 1)
            elif scoring.bias:
                logits += scoring.bias.table[np.clip(place - np.array(seen), -3, 3) + 3, n]
            weights = softmax(logits)
            output[b, t, n] = weights @ v[b, seen, shared]
    return output


def with_gradients(attend, arrays, mask, scoring=PLAIN):
    @jax.jit
    def run(arrays, mask, scoring):
        output, pull = jax.vjp(lambda qkv, scoring: attend(*qkv, mask, scoring), arrays, scoring)
        return output, pull(jnp.cos(jnp.arange(output.size)).reshape(output.shape))

    return run(arrays, mask, scoring)


@pytest.mark.parametrize("scoring", SCORINGS)
@settings(max_examples=7)
@given(
    seed=st.integers(0, 1000),
    queries=st.sampled_from([1, 7, 12]),
    past=st.sampled_from([0, 6]),
    kv_heads=st.sampled_from([1, 2, 4]),
    causal=st.booleans(),
    window=st.sampled_from([None, 3]),
)
def test_back_ends_equal_the_definition(scoring, seed, queries, past, kv_heads, causal, window):
    random = np.random.default_rng(seed)
    arrays = inputs(random, 2, queries, queries + past, kv_heads=kv_heads)
    keys = (1 + (random.random((2, queries + past)) < 0.2).cumsum(-1)) % 4
    offsets = random.integers(0, past + 1, 2)
    own = np.stack([row[at : at + queries] for row, at in zip(keys, offsets, strict=True)])
    mask = Mask(own, keys, offsets if past else None, causal, window)
    expected = with_gradients(reference.attend, arrays, mask, scoring)
    np.testing.assert_allclose(expected[0], by_hand(*arrays, mask, scoring), atol=1e-5)
    actual = with_gradients(small_blocks, arrays, mask, scoring)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


def test_the_mask_given_to_cudnn_is_right():
    """Through JAX's XLA implementation of the same call, since cuDNN itself needs a GPU."""
    arrays = inputs(np.random.default_rng(0), 2, 6, 6)
    segments = np.array([[1, 1, 2, 2, 2, 0], [0] * 6])
    mask, attend = Mask(segments, segments), functools.partial(cudnn.attend, implementation="xla")
    assert_trees_close(*(with_gradients(f, arrays, mask) for f in (attend, reference.attend)))


def test_a_back_end_that_cannot_comply_raises():
    ones = np.ones((1, 4), int)
    with pytest.raises(UserError, match="NVIDIA"):
        attention(
            *inputs(np.random.default_rng(0), 1, 4, 4), Mask(ones, ones), Scoring(1.0), "cudnn"
        )


def test_blocks_of_other_documents_and_of_the_future_are_not_read():
    q, k, v = inputs(np.random.default_rng(0), 1, 16, 16)
    segments = np.repeat([[1, 2]], 8, axis=1)
    clean = small_blocks(q, k, v, Mask(segments, segments), Scoring(1.0))
    v[:, :8] = v[:, 12:] = np.nan
    poisoned = small_blocks(q, k, v, Mask(segments, segments), Scoring(1.0))
    np.testing.assert_array_equal(poisoned[:, 8:12], clean[:, 8:12])


@pytest.mark.parametrize("attend", [reference.attend, small_blocks])
def test_window_of_4_lets_position_9_see_6_to_9(attend):
    zeros, ones = np.zeros((1, 12, 1, 12), np.float32), np.ones((1, 12), int)
    values = np.eye(12, dtype=np.float32)[None, :, None]
    seen = attend(zeros, zeros, values, Mask(ones, ones, window=4), Scoring(1.0))[0, 9, 0]
    assert np.flatnonzero(seen).tolist() == [6, 7, 8, 9]


@given(st.integers(0, 1000), st.booleans(), st.sampled_from([None, 1, 9]))
def test_no_block_is_skipped_or_left_unmasked_wrongly(seed, causal, window):
    random = np.random.default_rng(seed)
    queries, keys = ((1 + (random.random((3, n)) < 0.08).cumsum(-1)) % 3 for n in (12, 24))
    mask = Mask(queries, keys, random.integers(-12, 24, 3), causal, window)
    allowed = np.asarray(mask.dense()).reshape(3, 3, 4, 8, 3)
    some, every = allowed.any((2, 4)), allowed.all((2, 4))
    for of_keys in (False, True):
        found = np.moveaxis(blocks.ranges(mask, 4, 3, of_keys), -1, 0)[..., None]
        others = np.arange(3 if of_keys else 8)
        live, unmasked = ((a <= others) & (others < b) for a, b in (found[:2], found[2:]))
        assert (live >= (some.mT if of_keys else some)).all()
        assert (unmasked <= (every.mT if of_keys else every)).all()


def test_blocks_below_the_diagonal_need_no_mask():
    ones = np.ones((1, 1200), int)
    expected = [[0, n + 1, 0, n] for n in range(300)]
    assert blocks.ranges(Mask(ones, ones), 4, 4)[0].tolist() == expected


def branching_rows():
    """Two prompts with replies, and each reply's places with those of its prompt."""
    segments = np.repeat(
        [1024, 1025, 1026, 1027, 2048, 2049, 2050, 3073, 0], [5, 3, 6, 2, 3, 1, 4, 4, 4]
    )
    replies = np.unique(segments[segments % 1024 > 0])
    paths = [np.flatnonzero((segments == n) | (segments == n // 1024 * 1024)) for n in replies]
    return np.int32(segments)[None], paths


@pytest.mark.parametrize("way", ["reference", "blockwise", "two passes"])
def test_replies_that_share_a_prompt_equal_separate_rows(way):
    (segments, paths), random = branching_rows(), np.random.default_rng(0)
    arrays, mask = inputs(random, 1, 32, 32), Mask(segments, segments, branching=True)
    two_passes = functools.partial(attend_with, InTwoPasses(blockwise))
    attend = {"reference": reference.attend, "blockwise": small_blocks}.get(way, two_passes)
    output = np.asarray(attend(*arrays, mask, PLAIN))
    for path in paths:
        ones = np.ones((1, len(path)), np.int32)
        expected = by_hand(*(x[:, path] for x in arrays), Mask(ones, ones), PLAIN)
        assert_trees_close(output[:, path], expected)
    assert_trees_close(*(with_gradients(f, arrays, mask) for f in (attend, reference.attend)))
