import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llm
from llm.checkpoint.sources import architecture
from llm.data import encoding
from llm.data.readers import File
from llm.evaluate import intervals, perplexity
from llm.evaluate.scoring import Scores
from llm.evaluate.windows import windows
from llm.inference.model import Model
from llm.model.config import ModelConfig
from llm.model.rescaling import rescaled
from tests import reference
from tests.cli.test_main import figures, run
from tests.support import (
    byte_tokenizer,
    column,
    number_tokenizer,
    reference_folder,
    tiny_model,
    train,
    write_jsonl,
)

IDS = np.random.default_rng(0).integers(3, 40, 70).tolist()


def spelt(ids):
    return " ".join(f"w{n}" for n in ids)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text(spelt(IDS))
    return tmp_path / "a.txt"


@pytest.fixture
def model():
    return Model(*tiny_model(), number_tokenizer())


def test_windows_of_each_document_equal_the_reference(model, text, tmp_path):
    records = write_jsonl(tmp_path / "b.jsonl", [spelt(IDS[:5]), "w7", spelt(IDS[9:12])])
    result = llm.perplexity(model, [text, records], 32)
    parts = [IDS[:32], IDS[32:64], IDS[64:], IDS[:5], IDS[9:12]]
    nats = [reference.nats(model.config, model.params, ids[:-1], ids[1:]) for ids in parts]
    assert (result["tokens"], result["windows"]) == (31 + 31 + 5 + 4 + 2, 5)
    assert result["loss"] == pytest.approx(np.hstack(nats).mean(), rel=1e-5)
    size = sum(len(" " + spelt(ids[1:])) for ids in parts)
    assert result["bits_per_byte"] == pytest.approx(
        np.hstack(nats).sum() / math.log(2) / size, rel=1e-5
    )
    by_position = [np.mean([each[n] for each in nats if n < len(each)]) for n in range(31)]
    assert column(result["by_position"], "first") == list(range(1, 32))
    assert column(result["by_position"]) == pytest.approx(by_position, rel=1e-5)
    assert llm.perplexity(model, text, 32, max_windows=1)["loss"] == pytest.approx(
        nats[0].mean(), rel=1e-5
    )


def test_bytes_are_counted_once_though_windows_split_characters(tmp_path):
    (text := tmp_path / "a.txt").write_text("a" + "밧줄" * 10)
    result = llm.perplexity(
        Model(*tiny_model(vocab_size=256), byte_tokenizer()), text, 16, stride=1
    )
    assert result["bits_per_byte"] == pytest.approx(result["loss"] / math.log(2))


def test_strided_windows_are_weighted_by_their_new_tokens(model, text, monkeypatch):
    text.write_text(spelt(IDS[:10]))

    def score(_, chosen):
        return Scores(
            [np.full(len(w.ids) - w.context, n) for w, n in zip(chosen, [1, 4], strict=True)], [], 1
        )

    monkeypatch.setattr(perplexity, "score", score)
    result = llm.perplexity(model, text, 8, stride=4)
    assert (result["tokens"], result["perplexity"]) == (9, pytest.approx(5.2945, abs=1e-4))


@given(st.integers(2, 70), st.integers(2, 20), st.integers(1, 19))
def test_overlapping_windows_score_every_token_once(tmp_path_factory, size, length, stride):
    np.save(path := tmp_path_factory.mktemp("ids") / "ids.npy", IDS[:size])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "CHUNK_LENGTH", 7)
        found = list(windows([File(path)], number_tokenizer(), length, min(stride, length - 1)))
    assert [n for window in found for n in window.ids[window.context :]] == IDS[1:size]
    assert all(len(window.ids) == length for window in found[:-1])


def test_a_mesh_gives_the_same_figures(tmp_path, text, use_devices):
    folder, scaling = (
        reference_folder("mixtral", tmp_path),
        {"rope": "dynamic", "factor": 2, "original_length": 8},
    )
    alone = llm.perplexity(llm.load(folder, "float32", **scaling), text, 27, stride=20)
    use_devices(8)
    split = llm.load(folder, "float32", mesh={"expert": 2, "context": 2, "tensor": 2}, **scaling)
    by_position = llm.perplexity(split, text, 27, stride=20)["by_position"]
    assert column(by_position) == pytest.approx(column(alone["by_position"]), rel=1e-5)


def test_a_scaling_replaces_the_checkpoints_and_starts_from_its_original_length():
    own = {"type": "yarn", "factor": 4, "original_length": 100, "attention_factor": 3}
    model = ModelConfig(max_length=400, position={"theta": 500, "scaling": own})
    assert rescaled(model, None, None, None) == model
    assert dict(rescaled(model, "none", None, None).position) == {
        "type": "rope",
        "theta": 500,
        "scaling": None,
    }
    linear = rescaled(model, "PI", 2, None)
    assert dict(linear.position.scaling) == {"type": "linear", "factor": 2, "original_length": 100}
    again = rescaled(linear, "yarn", 16, None).position.scaling
    assert (again.original_length, again.magnitude) == (100, pytest.approx(1.277259))
    assert rescaled(model, "llama3", 2, 50).position.scaling.original_length == 50


def test_ntk_is_a_larger_theta_and_is_exported_as_one(tmp_path):
    folder = reference_folder("llama", tmp_path)
    config = architecture(folder)
    theta = config.position.theta * 4 ** (config.head_size / (config.head_size - 2))
    llm.convert(folder, tmp_path / "out", to="hf", rope="ntk", factor=4)
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert (written["rope_theta"], written["rope_scaling"]) == (pytest.approx(theta), None)
    scaled = llm.load(folder, rope="ntk", factor=4).logits([IDS])
    np.testing.assert_allclose(scaled, llm.load(tmp_path / "out").logits([IDS]), atol=1e-4)
    assert abs(scaled - llm.load(folder).logits([IDS])).max() > 0.01


def test_a_run_extends_a_checkpoint_and_its_export_says_how(run_file, tmp_path):
    train(run_file)
    longer = [
        f"init_from={tmp_path}/run",
        f"run_dir={tmp_path}/b",
        "model={}",
        "tokenizer={}",
        "train.seq_len=64",
    ]
    rows = train(run_file, *longer, "rope={type: yarn, factor: 4}")
    assert column(train(run_file, *longer, "rope={type: yarn, factor: 4}", from_step=2)) == column(
        rows
    )
    with pytest.raises(llm.UserError, match=r"rope\.factor was 4"):
        train(run_file, *longer, "rope={type: yarn, factor: 2}")
    written = json.loads(
        (llm.convert(tmp_path / "b", tmp_path / "out", to="hf") / "config.json").read_text()
    )
    assert written["max_position_embeddings"] == 64
    assert (
        written["rope_scaling"].items()
        >= {"factor": 4, "original_max_position_embeddings": 16}.items()
    )


def test_the_commands_state_the_scaling(tmp_path, text, capsys):
    folder, scaling = (
        reference_folder("llama", tmp_path),
        ["--rope=yarn", "--factor=2", "--original-length=16"],
    )
    assert (
        "RoPE yarn x2 from 16"
        in run(capsys, "eval", "perplexity", folder, text, "--length=32", *scaling)[1]
    )
    for command in (
        ["eval", "perplexity", folder, text, "--length=32"],
        ["generate", folder, "--prompt=w5"],
    ):
        assert figures(capsys, *command, *scaling)["rope"]["scaling"]["type"] == "yarn"


@pytest.mark.parametrize(
    ("case", "options", "cause"),
    [
        ("llama", ["--length=1"], "length: Input should be greater"),
        ("llama", ["--stride=9"], "would leave text out"),
        ("llama", ["--rope=yarn"], "yarn needs a factor"),
        ("llama", ["--factor=2"], "needs a kind of rope"),
        ("llama", ["--rope=xpos", "--factor=2"], "'linear', 'pi', 'ntk'"),
        ("llama", ["--rope=pi", "--factor=0.5"], "factor: Input should be greater"),
        ("llama", ["--rope=longrope", "--factor=2"], "lists of factors"),
        ("llama", ["absent.txt"], "no such file"),
        ("gpt2", ["--rope=pi", "--factor=2"], "no RoPE to scale"),
        ("gpt2", ["--length=9999"], "cannot read 9999"),
        ("bert", [], "needs a decoder"),
    ],
)
def test_mistakes(tmp_path, text, capsys, case, options, cause):
    status, _, errors = run(
        capsys, "eval", "perplexity", reference_folder(case, tmp_path), text, "--length=8", *options
    )
    assert status == 2 and cause in errors


def test_a_text_that_is_scored_in_groups_gives_the_same(model, text, monkeypatch):
    whole = llm.perplexity(model, text, 16, stride=8)
    monkeypatch.setattr(perplexity, "_GROUP_TOKENS", 20)
    grouped = llm.perplexity(model, text, 16, stride=8)
    for key in ("loss", "interval", "bits_per_byte", "tokens", "windows"):
        assert grouped[key] == pytest.approx(whole[key], rel=1e-5)
    assert column(grouped["by_position"]) == pytest.approx(column(whole["by_position"]), rel=1e-5)


def test_a_long_series_keeps_its_interval(monkeypatch):
    monkeypatch.setattr(intervals.Series, "MOST", 100)
    values, series = np.random.default_rng(0).normal(size=4096), intervals.Series()
    for part in np.array_split(values, 37):
        series.extend(part)
    assert series.interval(values.mean()) == pytest.approx(intervals.of_series(values), abs=0.02)


def test_a_token_array_has_a_document_for_each_end_token(tmp_path):
    tokenizer = number_tokenizer()
    end = tokenizer.eos_id
    np.save(tmp_path / "a.npy", [5, 6, end, 7, 8, 9, end])
    found = windows([File(tmp_path / "a.npy")], tokenizer, 16, 16)
    assert [window.ids.tolist() for window in found] == [[5, 6, end], [7, 8, 9, end]]
