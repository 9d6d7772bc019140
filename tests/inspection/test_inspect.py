from pathlib import Path

import numpy as np
import pytest

import llm
from llm.inference.model import Model
from llm.model.inside import induction_scores
from tests.cli.test_main import figures, run
from tests.support import number_tokenizer, reference_folder, tiny_model

IDS, TARGET = [5, 9, 30, 7, 12, 8], [11, 6, 21]
STORED = Path(__file__).with_name("insides.npz")  # from tools/peers/transformers_reference.py


def assert_same_inside(model, name, stored, tolerance):
    inside = model.inside(IDS, TARGET if model.config.encoder_layers else None)
    ours = {f"{name}:{key}_attention": maps for key, maps in inside.attention.items()}
    ours |= {f"{name}:{key}_states": states for key, states in inside.states.items()}
    assert ours.keys() == {key for key in stored if key.startswith(f"{name}:")}
    for key, values in ours.items():
        np.testing.assert_allclose(values, stored[key], atol=tolerance * abs(stored[key]).max())


@pytest.mark.parametrize("case", ["gpt2", "bert", "t5", "gemma2", "mixtral"])
def test_maps_and_states_are_those_of_transformers(case, tmp_path, use_devices):
    use_devices(2)
    mesh = {"tensor": 2} if case == "gemma2" else None
    with np.load(STORED) as stored:
        model = llm.load(reference_folder(case, tmp_path), "float32", mesh)
        assert_same_inside(model, case, stored, 1e-5)


def test_an_induction_head_looks_at_what_came_next():
    maps = np.zeros((1, 2, 7, 7))  # a start token, and three tokens twice
    maps[0, 0, [4, 5, 6], [2, 3, 4]] = maps[0, 1, [4, 5, 6], [1, 2, 3]] = 1
    assert induction_scores(maps, 3).tolist() == [[1, 0]]


def test_expert_load_counts_every_choice():
    model = Model(*tiny_model(experts={"count": 4, "active": 2}), number_tokenizer())
    load = model.inside(IDS, attention=False).expert_load
    choices = load * len(IDS) * 2 / 4
    assert load.shape == (2, 4) and choices.sum(1) == pytest.approx([12, 12])
    assert choices == pytest.approx(choices.round(), abs=1e-5)
    with pytest.raises(llm.UserError, match="shorten the text"):
        model.inside([5] * 20_000)


def test_the_command(tmp_path, capsys):
    folder, output = reference_folder("t5", tmp_path), tmp_path / "inside"
    weights = (folder / "model.safetensors").rename(tmp_path / "weights")
    found = figures(capsys, "inspect", folder, "--text", "w5 w30")
    assert found["parameters"] == sum(each["parameters"] for each in found["arrays"])
    assert (found["text"]["ids"], found["text"]["tokens_per_character"]) == ([5, 30], 2 / 6)
    assert "decoder.layer_*.cross.query.kernel" in run(capsys, "inspect", folder)[1]
    weights.rename(folder / "model.safetensors")
    options = "--text", "w5 w30", "--target", "w7", "--output", output, "--layer", 1
    assert run(capsys, "inspect", folder, *options)[0] == 0
    names = {"encoder", "decoder", "cross", "decoder-layer-1", "cross-layer-1"}
    assert {path.stem for path in output.glob("*.png")} == names
    with np.load(output / "arrays.npz") as arrays:
        assert arrays["cross_attention"].shape == (2, 2, 2, 3)
    sparse = reference_folder("mixtral", tmp_path)
    shown = run(capsys, "inspect", sparse, "--text", "w5", "--experts", "--induction")[1]
    assert "highest load" in shown and "induction score" in shown
    for wrong in (["--experts"], ["--induction"], ["--text", "w5", "--layer", 2]):
        assert run(capsys, "inspect", folder, *wrong)[0] == 2
