import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llm
from llm.data.formats import records
from llm.scaling.fitting import read_runs
from llm.scaling.law import Law, Runs, fit
from llm.training import grid
from tests.cli.test_main import figures, run
from tests.support import column, read_metrics, train

LAW = Law(1.7, 400.0, 1800.0, 0.34, 0.37)
GRID = np.array([*itertools.product(np.geomspace(1e7, 1e9, 5), np.geomspace(1e9, 1e11, 5))]).T


def table(path, sizes, tokens, losses):
    rows = (f"{n:.0f},{d:.0f},{loss}\n" for n, d, loss in zip(sizes, tokens, losses, strict=True))
    path.write_text("parameters,tokens,loss\n" + "".join(rows))
    return path


@settings(max_examples=8)
@given(st.floats(0.5, 3), st.floats(0.15, 0.8), st.floats(0.15, 0.8))
def test_a_law_is_found_again(floor, alpha, beta):
    law = Law(floor, 1e7**alpha, 2 * 1e9**beta, alpha, beta)
    assert fit(Runs(*GRID, law.loss(*GRID))) == pytest.approx(law, rel=1e-4)


def test_intervals_hold_the_truth_despite_noise_and_an_outlier(tmp_path, capsys):
    losses = LAW.loss(*GRID) * np.random.default_rng(0).normal(1, 0.002, 25)
    losses[7] *= 1.5
    path, plot = table(tmp_path / "runs.csv", *GRID, losses), tmp_path / "law.png"
    found = figures(capsys, "scaling", "fit", path, "--flops", 1e22, "--plot", plot)
    for name, value in LAW._asdict().items():
        assert found["intervals"][name][0] < value < found["intervals"][name][1]
    assert found["alpha"] == pytest.approx(0.34, abs=0.02) and not found["doubts"]
    assert found["best"]["loss"] == pytest.approx(LAW.best(1e22)["loss"], rel=0.01)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_best_size():
    """Without serving there is a closed form. With it, a search by brute force."""
    ratio = (LAW.alpha * LAW.A / (LAW.beta * LAW.B)) ** (1 / (LAW.alpha + LAW.beta))
    size = ratio * (1e22 / 6) ** (LAW.beta / (LAW.alpha + LAW.beta))
    assert LAW.best(1e22)["parameters"] == pytest.approx(size, rel=1e-5)
    sizes, best = np.geomspace(1e7, 4.9e9, 100_000), LAW.best(1e22, served=1e12)
    found = sizes[LAW.loss(sizes, (1e22 - 2e12 * sizes) / 6 / sizes).argmin()]
    assert best["parameters"] == pytest.approx(found, rel=1e-3) and found < size / 2
    assert best["parameters"] * (6 * best["tokens"] + 2e12) == pytest.approx(1e22)


@pytest.mark.parametrize(
    ("sizes", "tokens", "doubt"),
    [
        (np.full(8, 1e8), np.geomspace(1e9, 1e11, 8), "alpha needs three or more sizes"),
        (np.geomspace(1e7, 1e9, 8), np.geomspace(2e8, 2e10, 8), "cannot be told apart"),
    ],
)
def test_runs_that_fit_perfectly_and_say_little(tmp_path, capsys, sizes, tokens, doubt):
    path = table(tmp_path / "runs.csv", sizes, tokens, LAW.loss(sizes, tokens))
    assert doubt in run(capsys, "scaling", "fit", path, "--bootstrap", 20)[1]


def test_tables_as_people_save_them(tmp_path):
    path = tmp_path / "runs.csv"
    path.write_bytes(
        (
            "\ufeffLoss;name;Tokens;PARAMETERS\r\n\r\n" + "2,5;a;1.000.000.000;1,200,000\r\n" * 6
        ).encode()
    )
    assert np.array(read_runs(path))[:, 0].tolist() == [1.2e6, 1e9, 2.5]
    for rows, cause in {"1,1,1\n": "has 1", "1,1,nan\n": r"runs\.csv:2: loss must be"}.items():
        path.write_text("parameters,tokens,loss\n" + rows)
        with pytest.raises(llm.UserError, match=cause):
            read_runs(path)


def test_a_plan_predicts_its_loss(run_file, tmp_path):
    found = llm.plan(run_file, devices=1, law=table(tmp_path / "runs.csv", *GRID, LAW.loss(*GRID)))
    assert found["law"]["loss"] == pytest.approx(LAW.loss(found["parameters"], 768), rel=1e-3)
    assert found["law"]["best"]["loss"] < found["law"]["loss"]


def test_a_sweep_shares_steps_and_equals_separate_runs(run_file, tmp_path, capsys):
    command = "scaling", "sweep", run_file, "checkpoint={keep: 1}", "--shapes", "16x1"
    first = figures(capsys, *command, "--tokens", "1280")["runs"]
    runs = figures(capsys, *command, "--tokens", "1280,2560")["runs"]
    assert runs[:1] == first and column(runs, "tokens") == [1280, 2560]
    assert column(read_metrics(tmp_path / "run/16x1-20"), "step") == list(range(9, 21))
    settings = "model.width=16", "train.steps=20", "optimizer.schedule.warmup_steps=0"
    assert (
        train(run_file, *settings, f"run_dir={tmp_path}/alone")[-1]["valid_loss"] == runs[1]["loss"]
    )
    assert (tmp_path / "run/runs.csv").read_text().count("\n") == 3
    assert "too short" in run(capsys, *command, "--tokens", "128")[2]
    assert "comparable" in run(capsys, *command, "--tokens", "1280", "validation.batches=1")[2]
    assert run(capsys, *command, "--shapes", "big", "--tokens", "1e3")[0] == 2


def test_a_count_that_may_be_a_fraction_is_refused(tmp_path):
    (path := tmp_path / "runs.csv").write_text("parameters,tokens,loss\n" + "70.426,1e9,3\n" * 6)
    with pytest.raises(llm.UserError, match="fraction or thousands"):
        read_runs(path)


def test_a_table_that_a_spreadsheet_saved_keeps_its_rows(tmp_path):
    path = tmp_path / "runs.csv"
    path.write_text("Parameters;Tokens;Loss;Shape;note\n1200;1,000,000;2,5;64x2;mine\n")
    for tokens in (2_000_000, 2_000_000):
        grid._enter(path, {"parameters": 1200, "tokens": tokens, "loss": 2.25, "shape": "64x2"})
    rows = [values for _, values in records(path, ["loss", "note"])]
    assert rows == [["2,5", "mine"], ["2.25", ""]]
    grid._enter(path, {"parameters": 1200, "tokens": 1_000_000, "loss": 2.4, "shape": "64x2"})
    rows = [values for _, values in records(path, ["loss", "note"])]
    assert rows == [["2.4", "mine"], ["2.25", ""]]  # a run that was redone replaces its row
