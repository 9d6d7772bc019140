import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

import llm
from llm.errors import UserError
from llm.generate import decode
from llm.generate.sampling import Sampler, Sampling
from llm.generate.scheduler import Prompt, Scheduler, Slots
from llm.inference.model import Model
from tests import reference
from tests.support import number_tokenizer, reference_folder, tiny_model

PROMPTS = [[5, 6], [9, 8, 7, 6, 5, 4, 3, 11, 12]]


@pytest.fixture
def model():
    return Model(*tiny_model(tie_embeddings=False), number_tokenizer())


def test_cached_greedy_decoding_equals_full_passes_of_the_reference(model):
    prompts = [*PROMPTS, [4, 7] * 62, [3, 9, 8] * 230]  # into a second block; over chunks
    results = model.generate(prompts, max_new_tokens=12, temperature=0)
    for prompt, result in zip(prompts, results, strict=True):
        full = reference.logits(model.config, model.params, prompt + result.token_ids)
        assert result.token_ids == full[len(prompt) - 1 : -1].argmax(-1).tolist()
        scores = log_softmax(full[len(prompt) - 1 : -1], -1).max(-1)
        np.testing.assert_allclose(result.log_probabilities, scores, atol=1e-4)
        assert len(result.token_ids) == 12 or result.token_ids[-1] == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_row_of_a_ragged_batch_equals_its_solo_run(dtype):
    model = Model(*tiny_model({"dtype": dtype}, tie_embeddings=False), number_tokenizer())

    def run(prompts):
        return model.generate(prompts, max_new_tokens=5, temperature=0)

    together = run([*PROMPTS, [7]])  # the fourth slot stays empty
    assert together == [*run(PROMPTS[:1]), *run(PROMPTS[1:]), *run([[7]])]
    assert np.isfinite([each.log_probabilities[0] for each in together]).all()
    assert np.isfinite(model.logits([*PROMPTS, []])).all()


def test_an_overflow_of_the_cache_is_refused(model):
    prompts = [Prompt([3] * 510, 0, 0)]
    slots = Slots([model.program], prompts, 2)
    with pytest.raises(UserError, match="514 tokens overflow a cache of 512"):
        Scheduler(slots, prompts, 4, None).advance(1)


@pytest.mark.parametrize("changes", [{}, {"experts": {"count": 4}}, {"type": "encoder_decoder"}])
def test_a_queue_longer_than_the_slots_gives_each_prompt_its_solo_result(changes):
    model = Model(*tiny_model(tie_embeddings=False, **changes), number_tokenizer())
    random = np.random.default_rng(0)
    stem = random.integers(3, 50, 40).tolist()
    prompts = [stem[: random.integers(40)] + random.integers(3, 50, 3).tolist() for _ in range(70)]
    options = {"max_new_tokens": 9, "stop": [5, 6, 7, 8]}
    results = model.generate(prompts, seed=list(range(70)), **options)
    assert len({len(each.token_ids) for each in results}) > 3
    for n in range(0, 70, 6):
        assert model.generate([prompts[n]], seed=[n], **options) == [results[n]]


@pytest.mark.parametrize(("length", "limit"), [(90, 70), (300, 5)])
def test_an_encoder_decoder_decodes_as_in_a_full_pass_at_odd_lengths(length, limit):
    model = Model(*tiny_model(tie_embeddings=False, type="encoder_decoder"), number_tokenizer())
    source = np.random.default_rng(0).integers(3, 50, length).tolist()
    (result,) = model.generate([source], max_new_tokens=limit, seed=0)
    logits = model.logits([source], [[model.config.start_id, *result.token_ids[:-1]]])[0]
    expected = log_softmax(logits, -1)[np.arange(len(logits)), result.token_ids]
    np.testing.assert_allclose(result.log_probabilities, expected, atol=1e-4)


def test_a_shared_prefix_is_read_once(model):
    stem = np.random.default_rng(0).integers(3, 50, 1600).tolist()
    prompts, options = (
        [[*stem, n, 4, 5] for n in range(3, 9)],
        {"max_new_tokens": 3, "temperature": 0},
    )
    results = model.generate(prompts, **options)
    assert results.usage.prefill_tokens == 1600 + 6 * 2
    assert results == [model.generate([each], **options)[0] for each in prompts]


def test_short_prompts_share_too_and_wait_for_no_long_one(model, monkeypatch):
    assert model.generate([[7] * 91] * 16, max_new_tokens=1).usage.prefill_tokens == 90
    computed, prefill = [], decode.prefill

    def counted(chunk, program, cache, history, stops, steps):
        computed.append(chunk * len(history) * steps)
        return prefill(chunk, program, cache, history, stops, steps)

    monkeypatch.setattr(decode, "prefill", counted)
    model.generate([[n] * 8 for n in range(3, 18)] + [[40] * 400], max_new_tokens=1)
    assert sum(computed) == 2 * 512


def test_prefixes_are_not_shared_between_different_frequencies():
    scaling = {"type": "dynamic", "factor": 4, "original_length": 8}
    model = Model(*tiny_model(position={"scaling": scaling}), number_tokenizer())
    stem = np.random.default_rng(0).integers(3, 50, 500).tolist()
    prompts, options = [stem[:400], stem], {"max_new_tokens": 2, "temperature": 0}
    for prompt, result in zip(prompts, model.generate(prompts, **options), strict=True):
        full = model.logits([prompt + result.token_ids])[0]
        scores = log_softmax(full[len(prompt) - 1 : -1], -1).max(-1)
        np.testing.assert_allclose(result.log_probabilities, scores, atol=1e-4)


def test_a_stop_string_may_span_tokens(model):
    free = model.generate(PROMPTS[1:], max_new_tokens=20, seed=0, temperature=9, stop=[])[0]
    a, b = free.token_ids[4:6]
    stop = f"{a} w{str(b)[0]}"
    cut = model.generate(PROMPTS[1:], max_new_tokens=20, seed=0, temperature=9, stop=stop)[0]
    assert (cut.text, cut.stopped) == (free.text[: free.text.index(stop)], True)
    assert cut.token_ids == free.token_ids[:6]
    pieces = list(model.stream(PROMPTS[1], max_new_tokens=20, seed=0, temperature=9, stop=stop))
    assert "".join(pieces) == cut.text
    assert len(pieces) > 3


def test_the_repetition_penalty_counts_the_prompt_and_the_new_tokens(model):
    ids = list(PROMPTS[1])
    for _ in range(8):
        logits = np.array(reference.logits(model.config, model.params, ids)[-1])
        logits[ids] = np.where(logits[ids] > 0, logits[ids] / 3, logits[ids] * 3)
        ids.append(int(logits.argmax()))
    options = {"max_new_tokens": 8, "temperature": 0, "repetition_penalty": 3}
    for draft in (None, "ngram", model):
        result = model.generate(PROMPTS[1:], draft=draft, **options)[0]
        assert result.token_ids == ids[9 : 9 + len(result.token_ids)]
        assert len(result.token_ids) == 8 or result.token_ids[-1] == 2


@pytest.mark.parametrize("greedily", [{"do_sample": False}, {"temperature": 0.0}])
def test_the_checkpoints_defaults_apply_unless_overridden(model, greedily):
    greedy = model.generate(PROMPTS, max_new_tokens=6, temperature=0)
    end = greedy[0].token_ids[3]
    stated = {**greedily, "max_new_tokens": 6, "top_k": -1, "eos_token_id": [2, end]}
    model.tokenizer.companions["generation_config.json"] = json.dumps(stated).encode()
    ids = greedy[0].token_ids
    assert model.generate(PROMPTS)[0].token_ids == ids[: ids.index(end) + 1]
    assert model.generate(PROMPTS, temperature=50, seed=0) != model.generate(PROMPTS)


def test_a_stop_token_ends_its_own_row_only(model):
    free = model.generate(PROMPTS, max_new_tokens=8, temperature=0)
    stop = next(token for token in free[0].token_ids[1:] if token not in free[1].token_ids)
    first, second = model.generate(PROMPTS, max_new_tokens=8, temperature=0, stop=[stop])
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
    scores = Sampling(temperature=0.5).sampler.log_probabilities(jnp.array([2.0, 1.0, 0.0]))
    assert scores[0] == pytest.approx(-0.142932, abs=1e-6)


def test_min_p_is_relative_to_the_likeliest_token():
    scores = Sampling(min_p=0.3).sampler.log_probabilities(
        jnp.log(jnp.array([0.5, 0.3, 0.14, 0.06]))
    )
    np.testing.assert_allclose(np.exp(scores), [0.625, 0.375, 0, 0], atol=1e-6)


@given(st.integers(0, 1000), st.integers(1, 12), st.floats(0.01, 1))
def test_top_k_and_top_p_keep_the_smallest_set_that_suffices(seed, top_k, top_p):
    odds = np.random.default_rng(seed).random(10)
    kept, best = [], np.argsort(-odds)[:top_k]
    while len(kept) < len(best) and odds[kept].sum() < top_p * odds[best].sum():
        kept.append(best[len(kept)])
    expected = np.zeros(10)
    expected[kept] = odds[kept] / odds[kept].sum()
    scores = Sampling(top_k=top_k, top_p=top_p).sampler.log_probabilities(jnp.log(odds))
    np.testing.assert_allclose(np.exp(scores), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(5, 1), (256, 1), (257, 1), (0, 0.01), (0, 0.8), (40, 0.5), (900, 0.9)]
)
def test_a_large_vocabulary_keeps_what_sorting_would_however_many_that_is(top_k, top_p):
    logits = np.random.default_rng(0).normal(size=(3, 3000)) * [[6], [1], [0.05]]
    logits = logits.round(2).astype(np.float32)  # with ties, of which the last row has hundreds
    scores = jax.jit(Sampler.log_probabilities)(Sampling(top_k=top_k, top_p=top_p).sampler, logits)
    for row, found in zip(logits.astype(float), scores, strict=True):
        ranked = np.sort(row)[::-1]
        ranked = ranked[ranked >= ranked[top_k - 1]]
        enough = np.searchsorted(softmax(ranked).cumsum()[:-1], top_p)
        expected = log_softmax(np.where(row >= ranked[enough], row, -np.inf))
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([""], {}, "empty"),
        ([[50]], {}, "outside the model's vocabulary"),
        ([[1.5]], {}, "list of token ids"),
        ([[[1, 2], [3]]], {}, "list of token ids"),
        (["w3"], {"temperature": -1}, "temperature"),
        (["w3"], {"max_new_tokens": 0}, "max_new_tokens"),
        (["w3"], {"max_new_tokens": 2**30}, "lower max_new_tokens"),
        (["w3"], {"stop": [""]}, "stop string is empty"),
        (["w3"], {"stop": [50]}, "outside the model's vocabulary"),
        (["w3"], {"seed": [1, 2]}, "2 seeds for 1 prompts"),
        (["w3"], {"temprature": 1}, "did you mean temperature"),
        (["w3"], {"chat": True}, "no chat template"),
        (["w3"], {"draft": "small"}, "a loaded model"),
    ],
)
def test_bad_requests_name_their_cause(model, prompts, options, cause):
    with pytest.raises(UserError, match=cause):
        model.generate(prompts, **options)


def test_short_prompts_beside_a_long_one_get_their_own_slots(tmp_path):
    model = llm.load(reference_folder("llama", tmp_path), "float32")
    prompts, seeds = [[5, 6], [7, 8, 9] * 600, [10]], (1, 2, 3)
    job = model.start(prompts, {"max_new_tokens": 5, "seed": seeds})
    capacities = [job.slots.capacity]
    together = job.finish()
    assert [*capacities, job.slots.capacity] == [2048, 512]
    assert together.usage.prefill_tokens == 1 + 1799
    for result, ids, seed in zip(together, prompts, seeds, strict=True):
        assert result == model.generate([ids], max_new_tokens=5, seed=(seed,))[0]
