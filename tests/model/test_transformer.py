import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.model.config import ModelConfig
from llm.model.cost import parameter_count, training_flops
from llm.model.transformer import layout_of
from llm.tokens import Batch, Tokens
from tests import reference
from tests.support import assert_trees_close, tiny_model

IDS = np.random.default_rng(0).integers(0, 50, 150).tolist()  # longer than an attention block


@jax.jit(static_argnums=0)
def logits_of(model, params, tokens):
    return model.readout(params)(model.run(params, tokens).hidden)


@jax.jit(static_argnums=0)
def extend(model, params, tokens, cache):
    return model.extend(params, tokens, cache)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"kv_heads": 4, "tie_embeddings": False},
        {"kv_heads": 1, "qk_norm": True, "head_size": 12, "position": {"theta": 500}},
    ],
)
def test_logits_equal_the_numpy_reference(changes):
    model, params = tiny_model(**changes)
    actual = logits_of(model, params, Tokens.padded([IDS], len(IDS)))[0]
    np.testing.assert_allclose(actual, reference.logits(model.config, params, IDS), atol=1e-4)


@pytest.mark.parametrize(
    "execution",
    [
        {"scan": True},
        {"remat": "full"},
        {"scan": True, "remat": "matmuls"},
        {"attention": "reference"},
    ],
)
def test_execution_settings_change_neither_values_nor_gradients(execution):
    def run(model, params):
        tokens = Tokens.padded([IDS[:9], IDS[:4]], 9)
        return jax.jit(jax.value_and_grad(lambda p: logits_of(model, p, tokens).var()))(params)

    assert_trees_close(run(*tiny_model(execution)), run(*tiny_model()))


def test_packed_documents_do_not_see_each_other():
    model, params = tiny_model()
    packed = Tokens(*np.array([[[5, 6, 7, 8, 9, 10]], [[1, 1, 1, 2, 2, 2]], [[0, 1, 2, 0, 1, 2]]]))
    alone = logits_of(model, params, Tokens.padded([[5, 6, 7], [8, 9, 10]], 3))
    assert_trees_close(logits_of(model, params, packed).reshape(alone.shape), alone)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=4))
def test_extending_a_cache_by_ragged_chunks_equals_one_pass(chunks):
    model, params = tiny_model()
    rows = [IDS[:16], IDS[16:32]]
    expected = logits_of(model, params, Tokens.padded(rows, 16))
    cache, read = model.empty_cache(2, 16), np.zeros(2, int)
    for sizes in chunks:
        spans = [slice(start, start + size) for start, size in zip(read, sizes, strict=True)]
        tokens = Tokens.padded([row[span] for row, span in zip(rows, spans, strict=True)], 4)
        actual, cache = extend(model, params, tokens, cache)
        for n, span in enumerate(spans):
            np.testing.assert_allclose(actual[n, : sizes[n]], expected[n, span], atol=1e-4)
        read += sizes
    assert cache.lengths.tolist() == read.tolist()


def test_head_size_is_not_derived_when_given():
    config = ModelConfig(width=1024, layers=1, heads=16, kv_heads=8, head_size=128, vocab_size=8)
    assert layout_of(config)["decoder"]["layer_0"]["attention"]["query"]["kernel"].shape == (
        1024,
        16,
        128,
    )


def test_parameters_and_flops():
    config, tokens = ModelConfig(kv_heads=2, vocab_size=8192), Tokens.padded([[0]] * 8, 512)
    assert parameter_count(config) == 12_587_904
    flops = training_flops(config, Batch(tokens, tokens.ids, tokens.segments).row_shape)
    assert flops == 512 * 6 * (12_582_912 + 6 * 384 * 512)
