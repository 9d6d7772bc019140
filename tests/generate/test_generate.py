import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.errors import UserError
from llm.generate.decode import Rules, decode
from llm.generate.sampling import Sampling
from llm.inference import Model, _row_keys
from tests import reference
from tests.support import number_tokenizer, tiny_model

PROMPTS = [[5, 6], [9, 8, 7, 6, 5, 4, 3, 11, 12]]


@pytest.fixture
def model():
    return Model(*tiny_model(tie_embeddings=False), number_tokenizer())


def open_rules(rows):
    return Rules(np.ones(50, bool), np.zeros(50, bool), _row_keys(0, np.arange(rows)))


def test_cached_greedy_decoding_equals_full_passes_of_the_reference(model):
    prompts = [*PROMPTS, [4, 7] * 62]  # the last one grows into a second block of the cache
    results = model.generate(prompts, max_new_tokens=12, temperature=0)
    for prompt, result in zip(prompts, results, strict=True):
        full = reference.logits(model.config, model.params, prompt + result.token_ids)
        assert result.token_ids == full[len(prompt) - 1 : -1].argmax(-1).tolist()
        assert len(result.token_ids) == 12 or result.token_ids[-1] == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_row_of_a_ragged_batch_equals_its_solo_run(dtype):
    transformer, params = tiny_model({"dtype": dtype}, tie_embeddings=False)

    def run(prompts):
        greedy = Sampling(temperature=0)
        return decode(transformer, params, prompts, 5, greedy, open_rules(len(prompts)))[0]

    assert run([*PROMPTS, []]) == [*run(PROMPTS[:1]), *run(PROMPTS[1:]), []]
    assert np.isfinite(Model(transformer, params, number_tokenizer()).logits([*PROMPTS, []])).all()


def test_an_overflow_of_the_cache_is_refused(model):
    with pytest.raises(UserError, match="overflow a cache of 8"):
        decode(model.transformer, model.params, [[3] * 6], 4, Sampling(), open_rules(1), capacity=8)


def test_a_stop_token_ends_its_own_row_only(model):
    free = model.generate(PROMPTS, max_new_tokens=8, temperature=0)
    stop = next(token for token in free[0].token_ids[1:] if token not in free[1].token_ids)
    first, second = model.generate(PROMPTS, max_new_tokens=8, temperature=0, stop=[f"w{stop}"])
    kept = free[0].token_ids[: free[0].token_ids.index(stop)]
    assert (first.token_ids, first.stopped) == ([*kept, stop], True)
    assert first.text == "".join(f" w{token}" for token in kept)
    assert second == free[1]


def test_ids_that_the_tokenizer_lacks_are_never_generated():
    model = Model(*tiny_model(), number_tokenizer(words=[0, 1, 2, 3, 9]))
    results = model.generate([[3]] * 40, max_new_tokens=5, temperature=50, seed=0)
    assert {token for result in results for token in result.token_ids} == {0, 1, 2, 3, 9}


def test_draws_follow_the_distribution_and_the_seed(model):
    options = {"max_new_tokens": 1, "temperature": 2.0, "top_k": 3}
    results = model.generate([[5]] * 4000, seed=1, **options)
    logits = reference.logits(model.config, model.params, [5])[0]
    odds = np.exp(logits / 2) * (logits >= np.sort(logits)[-3])
    shares = np.bincount([result.token_ids[0] for result in results], minlength=50) / 4000
    np.testing.assert_allclose(shares, odds / odds.sum(), atol=0.025)
    assert model.generate([[5]] * 32, seed=1, **options) == results[:32]
    assert model.generate([[5]] * 32, seed=2, **options) != results[:32]


def test_temperature():
    scores = Sampling(temperature=0.5).log_probabilities(jnp.array([2.0, 1.0, 0.0]))
    assert scores[0] == pytest.approx(-0.142932, abs=1e-6)


@given(st.integers(0, 1000), st.integers(1, 12), st.floats(0.01, 1))
def test_top_k_and_top_p_keep_the_smallest_set_that_suffices(seed, top_k, top_p):
    odds = np.random.default_rng(seed).random(10)
    kept, best = [], np.argsort(-odds)[:top_k]
    while len(kept) < len(best) and odds[kept].sum() < top_p * odds[best].sum():
        kept.append(best[len(kept)])
    expected = np.zeros(10)
    expected[kept] = odds[kept] / odds[kept].sum()
    scores = Sampling(top_k=top_k, top_p=top_p).log_probabilities(jnp.log(odds))
    np.testing.assert_allclose(np.exp(scores), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([""], {}, "empty"),
        ([[50]], {}, "outside the model's vocabulary"),
        ([[1.5]], {}, "list of token ids"),
        (["w3"], {"temperature": -1}, "temperature"),
        (["w3"], {"max_new_tokens": 0}, "max_new_tokens"),
        (["w3"], {"max_new_tokens": 2**30}, "lower max_new_tokens"),
        (["w3"], {"stop": ["w3 w4"]}, "one token"),
    ],
)
def test_bad_requests_name_their_cause(model, prompts, options, cause):
    with pytest.raises(UserError, match=cause):
        model.generate(prompts, **options)
