import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import llm
from llm.checkpoint import digests
from llm.checkpoint.hf import exporting, mapping
from llm.checkpoint.hf.families import FAMILIES
from llm.checkpoint.hf.importing import read_config
from llm.checkpoint.hf.tokenizer import _rebuilt
from llm.checkpoint.sources import open_source
from llm.data.store import TokenStore
from llm.inference.model import Model
from llm.model.config import ModelConfig
from llm.model.transformer import layout_of
from llm.model.weights import abstract, flatten
from tests.data.test_tokenizer import CODE, KOREAN, ours, with_dummy_prefix
from tests.support import (
    REFERENCES,
    column,
    logits_of_row,
    reference_folder,
    reference_inputs,
    sentences,
    train,
)

ROOT = Path(__file__).parents[2]


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    return folder


def position(tmp_path, **changes):
    shutil.rmtree(tmp_path / "llama", ignore_errors=True)
    return read_config(reference_folder("llama", tmp_path, **{"rope_parameters": None} | changes))[
        1
    ].position


def test_both_spellings_of_rope_agree_and_conflicts_are_refused(tmp_path):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 64}
    old = position(tmp_path, rope_theta=5e5, rope_scaling={"type": "yarn", **yarn})
    new = position(tmp_path, rope_parameters={"rope_type": "yarn", "rope_theta": 5e5, **yarn})
    assert old == new
    assert (old.theta, old.scaling.factor) == (5e5, 4)  # although the two lengths are equal
    with pytest.raises(llm.UserError, match="rope_theta is both"):
        position(tmp_path, rope_theta=1e4, rope_parameters={"rope_theta": 5e5})
    with pytest.raises(llm.UserError, match="type is both"):
        position(tmp_path, rope_scaling={"type": "linear", "rope_type": "yarn", "factor": 2})


def test_optional_scaling_keys_are_kept_or_refused(tmp_path):
    def magnitude(**keys):
        return position(
            tmp_path, rope_scaling={"type": "yarn", "factor": 16, **keys}
        ).scaling.magnitude

    assert (magnitude(), magnitude(attention_factor=1.0)) == (pytest.approx(1.277259), 1.0)
    with pytest.raises(llm.UserError, match="did you mean attention_factor"):
        magnitude(atention_factor=1.0)


@pytest.mark.parametrize(
    ("case", "config", "tensors", "cause"),
    [
        ("qwen2", {}, {"model.layers.1.self_attn.k_proj.bias": None}, "k_proj.bias is missing"),
        (
            "qwen2",
            {},
            {"model.layers.0.mlp.up_proj.bias": np.ones(12, "f")},
            "no place.*up_proj.bias",
        ),
        ("llama", {"tie_word_embeddings": False}, {}, "lm_head.weight is missing"),
        ("llama", {"intermediate_size": 10**7}, {}, "has shape"),
        ("llama", {"num_hidden_layers": 10**9}, {}, "layers"),
        (
            "llama",
            {},
            {"model.norm.weight": np.ones(16, np.int8)},
            "model.norm.weight is quantized",
        ),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, {}, r"quantized \(gptq\)"),
        ("llama", {"model_type": "mamba"}, {}, "family mamba is not supported"),
        ("llama", {"model_type": "m" * 9999}, {}, "family m{80} is not supported"),
        ("llama", {"hidden_act": "r" * 9999}, {}, "hidden_act: 'r{79} is not supported"),
        ("llama", {"quantization_config": {"quant_method": "q" * 9999}}, {}, r"\(q{80}\)"),
        ("llama", {"hidden_act": "relu2"}, {}, "hidden_act: 'relu2'"),
        ("llama", {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": "yarn"}, {}, "wrong kind"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, {}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}, "scale_attn_by_inverse"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(tmp_path, case, config, tensors, cause):
    source = edit_tensors(reference_folder(case, tmp_path, **config), tensors)
    with pytest.raises(llm.UserError, match=cause):
        llm.convert(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_pickles_cut_files_and_escaping_paths_are_refused(tmp_path):
    source = reference_folder("llama", tmp_path)
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(llm.UserError, match="not a whole safetensors file"):
        llm.load(source)
    weights.rename(source / "pytorch_model.bin")
    with pytest.raises(llm.UserError, match="Pickled"):
        llm.load(source)
    (source / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with pytest.raises(llm.UserError, match="not in its folder"):
        llm.load(source)


def test_a_destination_is_never_destroyed_or_left_half_written(tmp_path):
    source = reference_folder("llama", tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(llm.UserError, match="exists"):
        llm.convert(source, source)
    edit_tensors(source, {"model.norm.weight": np.full(16, 1e6, "f")})
    with pytest.raises(llm.UserError, match="too large for float16"):
        llm.convert(source, tmp_path / "out", to="hf", dtype="float16")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_stored_head_is_tied_only_if_it_is_a_copy(tmp_path):
    source = reference_folder("llama", tmp_path)
    table = load_file(source / "model.safetensors")["model.embed_tokens.weight"]
    assert llm.load(edit_tensors(source, {"lm_head.weight": table})).config.tie_embeddings
    assert not llm.load(edit_tensors(source, {"lm_head.weight": 2 * table})).config.tie_embeddings


def test_shards_dtype_and_companions_survive(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 2000)
    source = reference_folder("mixtral", tmp_path)
    (source / "chat_template.jinja").write_text("{{ messages }}")
    (source / "generation_config.json").write_text('{"eos_token_id": [7, 9], "top_k": 3}')
    export = llm.convert(llm.convert(source, tmp_path / "a"), tmp_path / "b", "hf", "bfloat16")
    assert len(list(export.glob("model-*.safetensors"))) > 3
    assert (export / "chat_template.jinja").read_text() == "{{ messages }}"
    assert json.loads((export / "config.json").read_text())["torch_dtype"] == "bfloat16"
    model = llm.load(export, dtype="float32")
    assert model.tokenizer.stop_ids == [7, 9, 2]
    rounded = jax.tree.map(
        lambda x: x.astype("bfloat16").astype("float32"), llm.load(source).params
    )
    jax.tree.map(np.testing.assert_array_equal, model.params, rounded)


@pytest.mark.parametrize("case", ["mixtral", "granitemoe", "gpt2", "bloom"])
def test_a_shard_of_any_tensor_can_be_read_alone(tmp_path, case):
    for tensor in open_source(reference_folder(case, tmp_path)).tensors().values():
        index = tuple(slice(size // 2, None) for size in tensor.shape)
        np.testing.assert_array_equal(tensor.read(index), tensor.read(())[index])


def test_fine_tuning_starts_from_the_imported_weights_on_any_mesh(run_file, tmp_path, use_devices):
    ids, _, expected = reference_inputs("mixtral")
    np.save(tmp_path / "ids.npy", ids)
    use_devices(8)
    rows = train(
        run_file,
        *("model={}", "tokenizer={}", f"init_from={reference_folder('mixtral', tmp_path)}"),
        *(
            f"data={{train: {tmp_path}/ids.npy, valid: {tmp_path}/ids.npy}}",
            "mesh={data: 2, fsdp: 4}",
        ),
        *("train={steps: 1, seq_len: 32}", "optimizer.learning_rate=1e-12"),
    )
    nats = -jax.nn.log_softmax(expected)[np.arange(31), np.array(ids[1:])].mean()
    assert rows[0]["valid_loss"] == pytest.approx(float(nats), rel=1e-5)


def test_a_model_without_a_tokenizer_takes_ids(tmp_path):
    ids, _, expected = reference_inputs("llama")
    ours = llm.convert(REFERENCES / "llama", tmp_path / "ours")
    model = llm.load(llm.convert(ours, tmp_path / "hf", to="hf"), "float32")
    np.testing.assert_allclose(logits_of_row(model, ids), expected, atol=1e-4)
    assert model.generate([ids], max_new_tokens=1, temperature=0)[0].token_ids == [
        expected[-1].argmax()
    ]
    with pytest.raises(llm.UserError, match="takes only ids"):
        model.generate("text")


def test_a_borrowed_tokenizer_brings_no_other_models_settings(run_file, tmp_path):
    lender = reference_folder("llama", tmp_path)
    (lender / "generation_config.json").write_text('{"eos_token_id": 9}')
    (lender / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    train(run_file, f"tokenizer={{path: {lender}, eos_token: w7}}")
    assert llm.load(llm.convert(tmp_path / "run", tmp_path / "hf", "hf")).tokenizer.stop_ids == [7]
    with pytest.raises(llm.UserError, match="tokenizer is not the one"):
        train(run_file, f"tokenizer={lender}")


def test_a_family_that_forces_its_tokenizer_does_not_get_ours(run_file, tmp_path):
    train(run_file, "model.biases=[qkv]")
    with pytest.raises(llm.UserError, match="Qwen2Tokenizer"):
        llm.convert(tmp_path / "run", tmp_path / "hf", "hf")


def test_a_killed_conversion_is_cleared_away_by_the_next(tmp_path):
    (tmp_path / ".out.99999999.partial").mkdir()
    assert [llm.convert(REFERENCES / "llama", tmp_path / "out")] == list(tmp_path.iterdir())


def test_a_trained_model_exports(run_file, tmp_path):
    train(run_file)
    models = [
        llm.load(tmp_path / "run"),
        llm.load(llm.convert(tmp_path / "run", tmp_path / "hf", "hf")),
    ]
    ids, again = (model.tokenizer.encode(KOREAN + CODE) for model in models)
    assert ids == again
    np.testing.assert_array_equal(*(logits_of_row(model, ids) for model in models))


@given(st.text(st.characters(exclude_characters="<", codec="utf-8")))
@example(KOREAN + CODE + " \u2581  " + " ".join(sentences(9)))
def test_an_exported_sentencepiece_gives_the_same_ids(text):
    rebuilt = tokenizers.Tokenizer.from_str(_rebuilt(ours()).to_str())
    assert rebuilt.encode(text).ids == ours().encode_plain([text])[0]
    assert rebuilt.decode(rebuilt.encode(text).ids) == text


def test_a_sentencepiece_that_normalises_exports_too():
    tokenizer, text = with_dummy_prefix(), " The  ｃａｔ sees 밧줄"
    assert _rebuilt(tokenizer).encode(text).ids == tokenizer.encode_plain([text])[0]


@pytest.mark.parametrize(
    ("changes", "family"),
    [
        ({}, "llama"),
        ({"qk_norm": True}, "qwen3"),
        ({"window": 8}, "mistral"),
        ({"heads": 5, "head_size": 64}, "mistral"),
        ({"experts": {}}, "mixtral"),
        ({"experts": {"width": 64}, "qk_norm": True}, "qwen3_moe"),
        ({"experts": {"shared_width": 64}}, "qwen2_moe"),
    ],
)
def test_architectures_find_their_family(changes, family):
    assert exporting.family_of(ModelConfig(vocab_size=8, max_length=8, **changes)).name == family


@pytest.mark.parametrize(("name", "family"), [("bert", "bert"), ("t5", "t5"), ("moe", "mixtral")])
def test_shipped_architectures_export(name, family):
    model = llm.load_config(ROOT / f"configs/{name}.yaml").model
    assert exporting.family_of(model.replace(vocab_size=8, max_length=8)).name == family


def test_an_architecture_that_no_family_has_is_refused_with_the_reason():
    with pytest.raises(llm.UserError, match="llama, cannot have norm_placement: post"):
        exporting.family_of(ModelConfig(vocab_size=8, norm_placement="post"))


def test_a_stated_head_size_is_used_and_exported():
    sizes = {"vocab_size": 8, "hidden_size": 1024, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    model = FAMILIES["qwen3"].read(sizes | heads)
    shapes = {link.name: link.shape for link in mapping.links(FAMILIES["qwen3"], model)}
    assert shapes["model.layers.0.self_attn.q_proj.weight"] == (2048, 1024)
    assert FAMILIES["qwen3"].write(model)["head_dim"] == 128


@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_released_formats_still_open_and_resume(tmp_path, monkeypatch, version):
    """The stored files are never rewritten: they stand for what users have on disk."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(version), tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    store = TokenStore(Path(__file__).with_name("format_1") / "store")
    assert store.document(1) == expected["second_document"]
    for source in ("run", "converted"):
        logits = llm.load(source, dtype="float32").logits([[5, 6, 7]])[0, -1, :4]
        assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-5)
    assert column(train("run.yaml"))[-2:] == pytest.approx(expected["last_losses"], rel=1e-4)


def test_a_released_run_with_adapters_still_opens_and_resumes(tmp_path, monkeypatch):
    """Without its `init_from`, which the copy leaves behind."""
    stored = Path(__file__).with_name("format_2") / "adapted"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    logits = llm.load("run", dtype="float32").logits([[5, 6, 7]])[0, -1, :4]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-5)
    assert column(train("run.yaml")) == pytest.approx(expected["last_losses"], rel=1e-4)


@pytest.mark.parametrize("case", ["mixtral", "qwen2_moe", "gpt2"])
def test_weights_arranged_for_a_cpu_give_the_results_of_the_declared_ones(case, tmp_path):
    narrow = llm.convert(reference_folder(case, tmp_path), tmp_path / "narrow", "hf", "bfloat16")
    model = llm.load(narrow, "float32")
    stored = open_source(narrow).params(abstract(layout_of(model.config), "float32", None))
    jax.tree.map(np.testing.assert_array_equal, model.params, stored)
    assert digests.of_arrays(flatten(model.params)) == digests.of_arrays(flatten(stored))
    plain = Model(model.transformer, stored, model.tokenizer)
    for prompts in [[5, 6, 7]], [[n + 3, 9] for n in range(12)]:
        found, expected = (
            [r.log_probabilities for r in m.generate(prompts, max_new_tokens=3, temperature=0)]
            for m in (model, plain)
        )
        np.testing.assert_allclose(np.hstack(found), np.hstack(expected), atol=1e-5)
