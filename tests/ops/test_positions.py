import math

import jax.numpy as jnp
import numpy as np
import pytest

from llm.ops.dropout import dropout
from llm.ops.experts import route
from llm.ops.positions import Sinusoidal, sequence_lengths
from llm.ops.rope import Rope


def test_yarn_ramps_as_checkpoints_do():
    rope = Rope(theta=1e6, scaling={"type": "yarn", "factor": 4, "original_length": 32768})
    ratios = rope.spectrum(128).long / Rope(theta=1e6).spectrum(128).long
    np.testing.assert_allclose(ratios[:24], 1, rtol=1e-6)
    np.testing.assert_allclose(ratios[40:], 0.25, rtol=1e-6)
    assert ratios[31] == pytest.approx(0.647059, rel=1e-5)
    cos = rope.spectrum(128).rotation(jnp.zeros((1, 1), int), jnp.ones((1, 1))).cos
    np.testing.assert_allclose(cos, 1.138629, rtol=1e-6)


def test_dynamic_scaling_follows_each_sequence_alone():
    rope = Rope(scaling={"type": "dynamic", "factor": 2, "original_length": 32})
    second = rope.spectrum(16).frequencies(jnp.array([[64], [20]]))[:, 0, 1]
    np.testing.assert_allclose(second**-8, [35097.92, 10_000], rtol=1e-5)


def test_each_packed_token_knows_its_documents_length():
    segments, positions = jnp.array([[1, 1, 2, 3, 3, 3]]), jnp.array([[0, 1, 0, 0, 1, 2]])
    assert sequence_lengths(segments, positions).tolist() == [[2, 2, 1, 3, 3, 3]]
    assert sequence_lengths(jnp.ones((1, 3), int), jnp.arange(3)[None]).tolist() == [[3, 3, 3]]


def test_sinusoids():
    expected = [math.sin(7), math.cos(7), math.sin(0.07), math.cos(0.07)]
    np.testing.assert_allclose(Sinusoidal()(jnp.array([[7]]), 4)[0, 0], expected, rtol=1e-6)


def test_dropout_keeps_the_mean_and_differs_by_site_token_and_feature():
    noise = jnp.uint32(np.random.default_rng(0).integers(2**32, size=(1, 400)))
    first, second = (
        np.asarray(dropout(jnp.ones((1, 400, 256)), 0.25, noise, n))[0] for n in (1, 2)
    )
    assert set(first.flat) == {0, np.float32(4 / 3)}
    assert first.mean() == pytest.approx(1, abs=0.01)
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(a.flat, b.flat)[0, 1]) < 0.015


def test_padding_does_not_reach_the_router():
    logits = jnp.float32(np.random.default_rng(0).normal(size=(1, 16, 4)))
    choice, padded = route(logits, jnp.arange(16)[None] < 4, 2, True)
    _, alone = route(logits[:, :4], jnp.ones((1, 4), bool), 2, True)
    for a, b in zip(padded, alone, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)
    assert (choice.experts[0] < 4).sum(-1).tolist() == [2] * 4 + [0] * 12
