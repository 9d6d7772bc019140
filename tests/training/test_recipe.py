import jax
import numpy as np
import pytest

import llm
from llm.training import recipe
from tests.support import column, train


def optimizer(run_file, *overrides):
    return llm.load_config(run_file, ["optimizer={}", *overrides]).optimizer


def test_from_scratch_the_rates_follow_the_width(run_file):
    narrow, wide = (optimizer(run_file, f"model={{width: {n}}}") for n in (128, 2048))
    assert (narrow.type, narrow.learning_rate, narrow.table_factor) == ("muon", 0.01, 4)
    assert (wide.learning_rate, wide.table_factor) == (0.0025, 1)
    assert optimizer(run_file, "model.width=32") == narrow
    assert optimizer(run_file, "model.type=encoder", "model.width=256").learning_rate == 0.0025


def test_what_is_set_stays_and_adamw_keeps_its_own(run_file):
    own = optimizer(run_file, "optimizer={momentum: 0.5, schedule: cosine, learning_rate: 1}")
    assert (own.momentum, own.learning_rate, own.schedule.type) == (0.5, 1, "cosine")
    adamw = optimizer(run_file, "optimizer=adamw")
    assert (adamw.learning_rate, adamw.table_factor, adamw.schedule.final_fraction) == (
        1e-3,
        1,
        0.1,
    )
    tuning = optimizer(run_file, "init_from=any", "model={}", "tokenizer={}")
    assert (tuning.type, tuning.learning_rate, tuning.weight_decay) == ("adamw", 5e-5, 0)


def test_only_tables_take_their_factor(run_file, tmp_path):
    def after_a_step(factor):
        settings = f"optimizer={{table_factor: {factor}, weight_decay: 0}}", "train.steps=1"
        train(run_file, *settings, f"run_dir={tmp_path}/{factor}")
        return llm.load(tmp_path / str(factor), "float32").params

    one, three = after_a_step(1), after_a_step(3)
    # Adam's first step moves every weight by the rate.
    assert np.median(abs(three["embedding"] - one["embedding"])) == pytest.approx(0.02, rel=0.01)
    jax.tree.map(np.testing.assert_array_equal, three["decoder"], one["decoder"])


def test_a_resume_keeps_the_defaults_that_it_began_with(run_file, tmp_path, monkeypatch):
    whole = train(run_file, "optimizer={}")
    monkeypatch.setattr(recipe, "for_muon", lambda _: {"learning_rate": 0.5})
    llm.train(llm.load_config(run_file, ["optimizer={}"]), from_step=2)
    assert column(train(run_file, "optimizer={}"), "loss") == column(whole, "loss")
    with pytest.raises(llm.UserError, match=r"clip_norm was 1\.0 and is now unset"):
        train(run_file, "optimizer={clip_norm: null}")


def test_a_run_of_adamw_goes_on_without_naming_it(run_file):
    train(run_file)
    rows = train(run_file, "optimizer={learning_rate: 1e-2}", "train.steps=7")
    assert rows[-1]["learning_rate"] == pytest.approx(1e-3)


def test_the_default_model_exports(run_file, tmp_path):
    rows = train(run_file, "optimizer={}", "train.steps=30")
    assert rows[-1]["valid_loss"] < rows[0]["loss"] - 1
    llm.convert(tmp_path / "run", tmp_path / "exported", to="hf")
    assert "LlamaForCausalLM" in (tmp_path / "exported/config.json").read_text()
