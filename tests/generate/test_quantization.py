from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llm
from llm.generate import decode, scheduler
from llm.inference.model import Model
from llm.ops import matvec, packed_heads
from llm.ops.quantized import Quantized, quantize
from tests.cli.test_main import figures, run
from tests.support import number_tokenizer, reference_folder, tiny_model

PROMPTS = [[5, 6, 7], list(range(3, 22)), [9], [4, 4], [8], [3, 9]]
GREEDY = {"max_new_tokens": 6, "temperature": 0}


def unpacked(weight):
    """By the documented format, in NumPy."""
    if not isinstance(weight, Quantized):
        return weight
    words, bits = np.asarray(weight.words).view(np.uint32), weight.words.shape[-2]
    fields = np.stack([words >> shift & 2**bits - 1 for shift in range(0, 32, bits)], -2).astype(
        int
    )
    values = np.where(fields < 2 ** (bits - 1), fields, fields - 2**bits)
    values = values * np.asarray(weight.scales, np.float32)[..., None, None, :]
    matrix = values.reshape(*words.shape[:-3], -1, words.shape[-1])[
        ..., : np.prod(weight.inputs), :
    ]
    return jnp.float32((matrix if weight.inputs_first else matrix.mT).reshape(weight.shape))


@settings(max_examples=8)
@given(st.sampled_from([5, 32, 70]), st.sampled_from([4, 8]), st.integers(0, 99))
def test_rounding_is_no_worse_than_plain_rounding(inputs, bits, seed):
    matrix = np.float32(
        np.random.default_rng(seed).standard_t(5, (inputs, 64)) * np.logspace(-6, 3, 64)
    )
    matrix[:, 0] = 0
    found = unpacked(
        Quantized(*jax.jit(quantize, static_argnums=1)(matrix, bits), (inputs,), (64,), True)
    )
    step = abs(matrix[:, 1:]).max(0) / (2 ** (bits - 1) - 1)
    assert not found[:, 0].any()
    assert (((found - matrix)[:, 1:] / step) ** 2).mean() < 1 / 12


@pytest.mark.parametrize("shape", [(96, 40), (7, 3), (34, 48)])
def test_one_row_times_a_matrix(shape):
    random = np.random.default_rng(0)
    row, stack = (
        random.normal(size=shape[0]),
        jnp.asarray(random.normal(size=(3, *shape)), jnp.bfloat16),
    )
    expected, product = row @ np.asarray(stack[2], float), jax.jit(matvec.product, static_argnums=2)
    for arguments in [
        (stack[2], True),
        (stack[2].T, False),
        (stack, True, 2),
        (stack.mT, False, 2),
    ]:
        np.testing.assert_allclose(product(row, *arguments), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "kind", "mesh"),
    [
        ("gpt2", "int8", None),
        ("t5", "int4", None),
        ("qwen2_moe", "int4", {"expert": 2, "tensor": 2, "fsdp": 2}),
    ],
)
def test_a_quantized_model_computes_with_exactly_its_rounded_weights(
    tmp_path, use_devices, case, kind, mesh
):
    folder = reference_folder(case, tmp_path)
    small = llm.load(folder, "float32", quantize=kind)
    params = jax.tree.map(unpacked, small.params, is_leaf=lambda x: isinstance(x, Quantized))
    for ours, original in zip(
        *map(jax.tree.leaves, (params, llm.load(folder, "float32").params)), strict=True
    ):
        assert abs(ours - original).max() <= abs(original).max() / (100 if kind == "int8" else 4)
    expected = Model(small.transformer, params, small.tokenizer).generate(PROMPTS, **GREEDY)
    runs = [small.generate(PROMPTS, **GREEDY), small.generate(PROMPTS[:1], **GREEDY)]
    if mesh:
        use_devices(8)
        runs.append(llm.load(folder, "float32", mesh, quantize=kind).generate(PROMPTS, **GREEDY))
    for results in runs:
        assert results == expected[: len(results)]
        np.testing.assert_allclose(
            results[0].log_probabilities, expected[0].log_probabilities, atol=1e-4
        )


def test_a_released_quantized_checkpoint_still_opens():
    """The stored files are never rewritten."""
    folder = Path(__file__).parents[1] / "checkpoint/format_2"
    logits = llm.load(folder / "quantized", "float32").logits([[5, 6, 7]])[0, -1, :4]
    assert logits.tolist() == pytest.approx([0.39991, -0.488735, 0.397719, 0.384757], abs=1e-5)


def test_a_saved_model_equals_one_quantized_at_load_time(tmp_path, capsys):
    folder, saved = reference_folder("llama", tmp_path), tmp_path / "small"
    (text := tmp_path / "a.txt").write_text("w3 w9 w4 w20 " * 30)
    found = figures(
        capsys, "quantize", folder, saved, "--to", "int4", "--text", text, "--length", 32
    )
    opened, fresh = llm.load(saved), llm.load(folder, quantize="int4")
    jax.tree.map(np.testing.assert_array_equal, opened.params, fresh.params)
    for when, kind in {"before": None, "after": "int4"}.items():
        exact = llm.load(folder, "float32", quantize=kind)
        assert found["perplexity"][when] == llm.perplexity(exact, text, 32)["perplexity"]
    assert found["bytes"]["after"] < found["bytes"]["before"] / 2
    assert opened.in_force["quantization"] == "int4"
    for command in (
        ["convert", saved, tmp_path / "x"],
        ["generate", saved, "--prompt=w3", "--quantize=int8"],
    ):
        status, _, errors = run(capsys, *command)
        assert status == 2
        assert "quantized to int4" in errors


@pytest.mark.parametrize(("kind", "levels"), [("int8", 128), ("int4", 8)])
@pytest.mark.parametrize("size", [64, 7])
def test_packed_heads_are_within_a_step(kind, levels, size):
    x = np.float32(
        np.random.default_rng(0).normal(size=(2, 9, 3, size)) * np.logspace(-9, 9, 9)[:, None, None]
    )
    found = packed_heads.unpack(
        packed_heads.pack(x, packed_heads.width(size, kind)), size, "float32"
    )
    assert (abs(found - x) <= 1.5 * abs(x).max(-1, keepdims=True) / levels).all()
    assert np.median(abs(found - x) / abs(x).max(-1, keepdims=True)) < 0.3 / levels
    np.testing.assert_allclose(
        packed_heads.spread(packed_heads.spread(x[:, 4:5])), x[:, 4:5], atol=1e-5
    )


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.03), ("int4", 0.5)])
def test_a_quantized_cache_is_small_and_close(kind, error):
    plain, small = (
        Model(*tiny_model(e, heads=1, kv_heads=1), number_tokenizer())
        for e in ({}, {"cache": kind})
    )
    expected, found = (m.generate(PROMPTS, max_new_tokens=1, temperature=0) for m in (plain, small))
    gaps = [
        a.log_probabilities[0] - b.log_probabilities[0]
        for a, b in zip(expected, found, strict=True)
    ]
    assert 0 < np.abs(gaps).mean() < error
    assert found.usage.cache_bytes / expected.usage.cache_bytes < (0.27 if kind == "int8" else 0.15)


def test_a_pass_without_a_cache_rounds_as_the_cache_does(tmp_path, use_devices):
    use_devices(4)
    folder = reference_folder("llama", tmp_path)
    model = llm.load(folder, "float32", {"context": 2, "tensor": 2}, quantize_cache="int4")
    (result,) = model.generate(PROMPTS[1:2], **GREEDY)
    logits = model.logits([PROMPTS[1] + result.token_ids])[0, len(PROMPTS[1]) - 1 : -1]
    np.testing.assert_allclose(
        result.log_probabilities, jax.nn.log_softmax(logits).max(-1), atol=1e-4
    )


def test_a_step_copies_neither_the_cache_nor_the_weights(monkeypatch):
    transformer, params = tiny_model({"dtype": "bfloat16"}, width=256, ffn_width=2048)
    model = Model(transformer, jax.tree.map(jnp.bfloat16, params), number_tokenizer())

    def measure(*arguments):
        raise MemoryError(
            decode.decode.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        )

    monkeypatch.setattr(scheduler, "decode", measure)
    with pytest.raises(MemoryError) as scratch:
        model.generate([[3]], max_new_tokens=8000)
    assert scratch.value.args[0] < 256 * 2048 * 2  # one matrix, and half of one layer's keys
