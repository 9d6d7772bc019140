import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from llm.errors import UserError
from llm.generate import speculation
from llm.generate.sampling import Sampling
from llm.inference.model import Model
from tests import reference
from tests.support import number_tokenizer, tiny_model

PROMPTS = [[5, 6], [9, 8, 7, 6, 5, 4, 3, 11, 12], [4, 7, 9] * 11]


def pair(noise=0.05, size=50, **changes):
    """A model, and a draft that often agrees with it."""
    transformer, params = tiny_model(tie_embeddings=False, **changes)
    random, tokenizer = np.random.default_rng(1), number_tokenizer(size)
    rough = jax.tree.map(lambda x: x + np.float32(random.normal(0, noise, x.shape)), params)
    return Model(transformer, params, tokenizer), Model(transformer, rough, tokenizer)


@pytest.mark.parametrize(
    "changes", [{}, {"window": 4}, {"experts": {"count": 4}}, {"type": "encoder_decoder"}], ids=str
)
def test_greedy_speculation_equals_plain_greedy(changes):
    model, draft = pair(0.02, **changes)
    options = {"max_new_tokens": 41, "temperature": 0}
    plain = model.generate(PROMPTS, **options)
    for helper in (draft, "ngram"):
        results = model.generate(PROMPTS, draft=helper, **options)
        assert results == plain
        assert 0 < results.usage.proposed >= results.usage.accepted
        for a, b in zip(results, plain, strict=True):
            np.testing.assert_allclose(a.log_probabilities, b.log_probabilities, atol=1e-4)


def test_speculation_stops_at_the_end_token_and_at_the_limit():
    model, _ = pair()
    free = model.generate(PROMPTS[1:2], max_new_tokens=9, temperature=0)[0].token_ids
    options = {"temperature": 0, "draft": model, "draft_tokens": 4}
    for limit in (1, 2, 4, 5, 6):
        results = model.generate(PROMPTS[1:2], max_new_tokens=limit, **options)
        assert results[0].token_ids == free[:limit]
    assert results.acceptance_rate == 1
    assert model.generate(PROMPTS[1:2], stop=[free[1]], **options)[0].token_ids == free[:2]


@pytest.mark.parametrize(
    ("settings", "wanted", "acceptance"),
    [
        ({}, [0.6, 0.3, 0.1], 0.6),
        ({"temperature": 0.5}, np.array([36, 9, 1]) / 46, 4 / 38 + 10 / 46),
        ({"top_p": 0.75}, [2 / 3, 1 / 3, 0], 1 / 3),
    ],
)
def test_verification_keeps_the_targets_distribution(settings, wanted, acceptance):
    shape, sampler = (20_000, 2, 3), Sampling(**settings).sampler
    target, draft = (
        jnp.broadcast_to(sampler.log_probabilities(jnp.log(jnp.array(odds))), shape)
        for odds in ([0.6, 0.3, 0.1], [0.2, 0.3, 0.5])
    )
    keys = jax.random.split(jax.random.key(0), shape[:2])
    guess = speculation.draw(keys[:, :1], draft[:, :1], speculation.GUESS)
    ids, accepted = speculation.verify(keys, target, guess, draft[:, :1])
    np.testing.assert_allclose(np.bincount(ids[:, 0], minlength=3) / 20_000, wanted, atol=0.015)
    assert accepted.mean() == pytest.approx(acceptance, abs=0.015)


@pytest.mark.parametrize("kind", ["model", "ngram"])
def test_sampled_speculation_gives_whole_texts_their_exact_probabilities(kind):
    model, draft = pair(0.15, size=4)
    prompt, count = [1, 3, 0, 1, 3], 3000

    def odds(ids, rest):
        if not rest or ids[-1] == 2:
            return {tuple(ids[5:]): 1.0}
        step = softmax(reference.logits(model.config, model.params, ids)[-1, :4] / 2)
        return {k: p * step[n] for n in range(4) for k, p in odds([*ids, n], rest - 1).items()}

    options = {"draft": draft if kind == "model" else kind, "draft_tokens": 2, "temperature": 2}
    # Small batches, so that the pacer cannot turn speculation off.
    runs = [model.generate([prompt] * 30, max_new_tokens=3, seed=n, **options) for n in range(100)]
    texts, exact = [tuple(each.token_ids) for run in runs for each in run], odds(prompt, 3)
    assert all(0 < run.acceptance_rate < 1 for run in runs[:5])
    expected = np.array(list(exact.values()), float)
    assert chisquare(list(map(texts.count, exact)), count * expected / expected.sum()).pvalue > 0.01


def test_look_up_prefers_the_longest_match_and_continues_repetitions():
    history = jnp.array([[1, 2, 3, 4, 9, 2, 5, 1, 2, 0], [7, 8, 7, 8, 0, 0, 0, 0, 0, 0]])
    found = speculation.look_up(history, jnp.array([9, 4]), 3)
    assert found.tolist() == [[3, 4, 9], [7, 8, 7]]


def test_a_repetition_ends_a_pause():
    ids = np.int32([*range(20), *range(5, 13)])
    assert (speculation.is_repeating(ids), speculation.is_repeating(ids[:-1])) == (True, False)


def test_a_useless_draft_is_rarely_asked():
    model, draft = pair(3.0)
    results = model.generate(PROMPTS[1:2], max_new_tokens=300, temperature=0, draft=draft)
    assert len(results[0].token_ids) == 300
    assert results.usage.proposed < 20


def test_a_draft_with_another_vocabulary_is_refused():
    model, _ = pair()
    with pytest.raises(UserError, match="another vocabulary"):
        model.generate(["w3"], draft=pair(size=49)[0])
