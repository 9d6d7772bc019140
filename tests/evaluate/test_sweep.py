import csv
import json
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

import llm
from llm.evaluate import advice, search, suite
from llm.inference.model import Model
from llm.model.config import ModelConfig
from tests.cli.test_main import figures
from tests.evaluate.test_perplexity import spelt
from tests.support import number_tokenizer, reference_folder, tiny_model, train


@pytest.fixture
def model():
    return Model(*tiny_model(max_length=32), number_tokenizer())


@pytest.fixture
def texts(tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / f"{name}.txt").write_text(
            spelt(np.random.default_rng(seed).integers(3, 40, 300))
        )
    return tmp_path / "a.txt", tmp_path / "b.txt"


def test_a_sweep_equals_single_runs_compiles_once_and_resumes(model, texts, tmp_path, monkeypatch):
    options = {"tasks": ["perplexity", "passkey"], "text": texts[0], "lengths": [64, 128]}
    options |= {"depths": 2, "samples": 1, "name": "<script>x</script>"}
    llm.sweep(model, tmp_path / "out", ropes=["none"], **options)
    compiled, runs, run = [], [], suite.Scoring.run
    monkeypatch.setattr(suite.Scoring, "run", lambda *arguments: runs.append(1) or run(*arguments))

    def note(event, *_, fun_name="", **__):
        compiled.extend(re.findall("nats|prefill|decode", fun_name) * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(note)
    found = llm.sweep(model, tmp_path / "out", **options)
    assert (len(runs), compiled) == (2 * 4, [])
    llm.perplexity(model, texts[0], 200)
    assert compiled == ["nats"]
    jax.monitoring.unregister_event_duration_listener(note)

    losses = {r["scaling"]: r["loss"] for r in found["results"] if "loss" in r}
    assert list(losses) == ["none", "linear x4", "ntk x4", "dynamic x4", "yarn x4"]
    for kind in ("dynamic", "yarn"):
        scaling = {"type": kind, "factor": 4, "original_length": 32}
        ids = np.int32(model.tokenizer.encode(texts[0].read_text())[:256]).reshape(2, 128)
        logits = Model(*tiny_model(position={"scaling": scaling}), model.tokenizer).logits(ids)
        nats = -np.take_along_axis(
            np.asarray(jax.nn.log_softmax(logits[:, :-1])), ids[:, 1:, None], -1
        )
        assert losses[f"{kind} x4"] == pytest.approx(nats.mean(), rel=1e-5)
    assert found["recommendation"]["scaling"] == min(losses, key=losses.get)
    assert json.loads((tmp_path / "out/sweep.json").read_text()) == found
    with (tmp_path / "out/sweep.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 5 * 2 * (1 + 3)
    page = (tmp_path / "out/report.html").read_text()
    assert "<script" not in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3

    other = Model(model.transformer, jax.tree.map(lambda x: x * 1.1, model.params), model.tokenizer)
    with pytest.raises(llm.UserError, match="the sweep of other weights"):
        llm.sweep(other, tmp_path / "out", **options)


def test_a_sweep_leaves_anothers_folder_alone(model, texts, tmp_path):
    with pytest.raises(llm.UserError, match="holds other files"):
        llm.sweep(model, tmp_path, text=texts[0])


def advised(**scalings):
    """Each has a loss and a score at 64, 128 and so on. The checkpoint's own loss is 3."""
    results = [
        {"scaling": name, "length": 64 << n, **figure}
        for name, cells in scalings.items()
        for n, (loss, score) in enumerate(cells)
        for figure in [{"loss": loss, "by_eighth": [3, loss]}] * (loss is not None)
        + [{"score": score, "samples": 20}] * (score is not None)
    ]
    configs, at_ease = dict.fromkeys(scalings, ModelConfig()), {"by_eighth": [3, 3]}
    found = advice.judge(configs, results, at_ease if "loss" in results[0] else None, Path())
    return found["recommendation"], [row["usable_length"] for row in found["scalings"]]


@pytest.mark.parametrize(
    ("a", "b", "winner"),
    [
        ((3.0, 0.95), (3.1, 1.0), "a"),
        ((3.0, 0.85), (3.1, 1.0), "b"),
        ((4.0, 0.1), (4.1, 0.7), "b"),
        ((np.nan, None), (5.0, None), "b"),
        ((None, 0.0), (None, 0.0), None),
    ],
)
def test_the_recommendation(a, b, winner):
    assert advised(a=[a], b=[b])[0]["scaling"] == winner


def test_a_scaling_holds_up_as_far_as_its_loss_stays_near_the_checkpoints_own():
    losses = {"none": [3.0, 3.5, 7.0], "linear": [4.0, 3.9, 3.9], "yarn": [3.3, 3.0, 3.1]}
    best, reach = advised(**{name: [(loss, None) for loss in row] for name, row in losses.items()})
    assert reach == [64, None, 256]
    assert "falls short at 64" in best["reason"]


def test_a_model_with_no_rope_and_no_stated_length(texts, tmp_path):
    model = llm.load(reference_folder("bloom", tmp_path))
    found = llm.sweep(model, tmp_path / "out", text=texts, lengths=[16, 32])
    assert (found["recommendation"]["scaling"], found["results"][1]["windows"]) == ("alibi", 4)
    with pytest.raises(llm.UserError, match="states no trained length"):
        llm.retrieval(model, "passkey")
    with pytest.raises(llm.UserError, match="no RoPE"):
        llm.search(model, *texts, 64)


@pytest.mark.parametrize("rope", ["yarn", "longrope"])
def test_the_lines_of_a_search_give_its_held_out_loss(texts, tmp_path, capsys, rope):
    folder, file = reference_folder("llama", tmp_path), tmp_path / "my rope.json"
    options = ["--length", 128, "--max-windows", 2]
    tuning = ["--text", texts[0], "--held-out", texts[1], "--rope", rope, "--original-length", 32]
    found = figures(
        capsys, "eval", "search", folder, *tuning, *options, "--trials", 9, "--output", file
    )
    assert found["tuning"]["after"] < found["tuning"]["before"]
    expected = pytest.approx(found["held_out"]["after"], rel=1e-6)
    again = figures(
        capsys, "eval", "perplexity", folder, texts[1], *options, *shlex.split(found["options"])
    )
    assert again["loss"] == expected
    from_run_file = llm.load(folder, **yaml.safe_load(found["run_file"]))
    edited = llm.load(
        reference_folder(
            "llama", tmp_path / "edited", rope_parameters=None, **json.loads(found["config_json"])
        )
    )
    exported = llm.convert(folder, tmp_path / "out", "hf", rope=str(file))
    assert llm.load(exported).config.max_length == round(32 * found["settings"]["factor"])
    for model in (from_run_file, edited, llm.load(exported)):
        assert llm.perplexity(model, texts[1], 128, max_windows=2)["loss"] == expected


def test_the_search_finds_the_bottom_of_a_bowl():
    def bowl(point):
        return np.log(point["a"] / 3) ** 2 + np.log(point["b"] / 0.5) ** 2

    best, losses = search._descend(bowl, {"a": 1, "b": 1}, 100)
    assert best == pytest.approx({"a": 3, "b": 0.5}, rel=0.03)
    assert len(losses) < 40


def test_a_search_refuses_to_report_on_its_own_text(model, texts):
    with pytest.raises(llm.UserError, match="the text that is tuned on"):
        llm.search(model, texts[0], texts[0], 64)


def test_evaluations_during_training_equal_those_of_the_checkpoint(run_file, tmp_path, use_devices):
    use_devices(2)
    (text := tmp_path / "long.txt").write_text("The cat sees the moon. A dog likes a bird. " * 60)
    wish = {"every": 4, "tasks": ["perplexity", "passkey"], "lengths": 256, "text": str(text)}
    rows = train(run_file, f"evaluate={wish}", "evaluate.samples=1", "mesh={fsdp: 2}")
    assert [row["step"] for row in rows if "eval_passkey_256" in row] == [4, 6]
    use_devices(1)
    result = llm.retrieval(llm.load(tmp_path / "run", "float32"), "perplexity", 256, text=text)
    assert rows[-1]["eval_loss_256"] == pytest.approx(result["results"][0]["loss"], rel=1e-5)
