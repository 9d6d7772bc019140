"""Each family against what transformers computed for a tiny random model."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import llm
from llm.checkpoint.hf.families import FAMILIES
from tests.support import CASES, REFERENCES, logits_of_row, reference_folder, reference_inputs


def test_every_family_has_a_reference():
    assert set(FAMILIES) <= set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_import_matches_transformers(tmp_path, case):
    ids, decoder_ids, expected = reference_inputs(case)
    model = llm.load(reference_folder(case, tmp_path), dtype="float32")
    np.testing.assert_allclose(logits_of_row(model, ids, decoder_ids), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_export_writes_what_transformers_wrote(tmp_path, case):
    source = reference_folder(case, tmp_path)
    export = llm.convert(llm.convert(source, tmp_path / "ours"), tmp_path / "export", to="hf")
    written, original = (load_file(folder / "model.safetensors") for folder in (export, source))
    assert written.keys() == original.keys()
    for name, values in original.items():
        np.testing.assert_array_equal(written[name], values, err_msg=name, strict=True)
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (export, source))
    # Their T5 calls every embedding tied, and a model with only experts has no dense width.
    free = {"t5_flan": {"tie_word_embeddings"}, "qwen3_moe": {"intermediate_size"}}.get(case, set())
    for key in ours.keys() & theirs.keys() - free:
        assert ours[key] == theirs[key] or not theirs[key], key


@pytest.mark.parametrize("case", [case for case in CASES if "bert" not in case])
def test_cached_decoding_equals_a_full_pass(tmp_path, case):
    """Past windows, and past the length at which a RoPE scaling changes its frequencies."""
    model = llm.load(reference_folder(case, tmp_path), dtype="float32")
    model.tokenizer.eos_id, model.tokenizer.companions = None, {}
    ids = reference_inputs(case)[0]
    prompts = [ids[:3], ids[3:17]]
    results = model.generate(prompts, max_new_tokens=10, temperature=0)
    for prompt, new in zip(prompts, (result.token_ids for result in results), strict=True):
        if model.config.type == "decoder":
            full = logits_of_row(model, prompt + new)[len(prompt) - 1 : -1]
        else:
            full = logits_of_row(model, prompt, [0, *new[:-1]])
        assert new == full.argmax(-1).tolist()


@pytest.mark.parametrize("case", ["bert", "t5", "llama_dynamic", "mixtral"])
def test_neighbours_and_padding_change_nothing(tmp_path, case):
    model, ids = llm.load(reference_folder(case, tmp_path), "float32"), reference_inputs(case)[0]
    decoder_ids = [ids[:4], ids[:20]] if case == "t5" else None
    alone = logits_of_row(model, ids[:16], decoder_ids and decoder_ids[0])
    beside = model.logits([ids[:16], ids], decoder_ids)[0, : len(alone)]
    np.testing.assert_allclose(beside, alone, atol=1e-5)


def test_positions_past_a_learned_table_are_refused(tmp_path):
    model = llm.load(reference_folder("gpt2", tmp_path))
    assert json.loads((REFERENCES / "gpt2/config.json").read_text())["n_positions"] == 48
    with pytest.raises(llm.UserError, match="learned 48 positions"):
        model.generate([[3] * 40], max_new_tokens=9)
    with pytest.raises(llm.UserError, match="learned 48 positions"):
        model.logits([[3] * 49])
