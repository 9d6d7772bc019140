import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

import llm
from llm.cli.main import main
from tests.support import column, read_metrics


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code, *capsys.readouterr()


def figures(capsys, *arguments):
    status, output, errors = run(capsys, *arguments, "--json")
    assert status == 0, errors
    return json.loads(output)


def test_from_text_to_generation(run_file, tmp_path, capsys):
    model = tmp_path / "own.model"
    command = ["tokenizer", "train", tmp_path / "train.jsonl", "--output", model]
    assert figures(capsys, *command, "--vocab-size", 320)["vocab_size"] == 320
    assert run(capsys, *command)[0] == 2
    stores = figures(capsys, "data", "prepare", run_file, f"tokenizer={model}")["stores"]
    assert column(stores, "documents") == [60, 9]
    trained = figures(capsys, "train", run_file, f"tokenizer={model}")
    assert trained["step"] == 6
    options = ["--prompt", "The cat", "--prompt", "", "--max-new-tokens", 4, "--temperature", 0]
    generated = figures(capsys, "generate", trained["checkpoint"], *options)
    expected = llm.load(tmp_path / "run").generate(["The cat", ""], max_new_tokens=4, temperature=0)
    assert column(generated["outputs"], "token_ids") == [result.token_ids for result in expected]
    assert generated["decode_tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("steps:", "stpes:"), "run.yaml:6: train.stpes: unknown key; did you mean steps?"),
        (("learning_rate", "learning-rate"), "run.yaml:5: optimizer.learning-rate: unknown key"),
        (("type: adamw", "type: sgd"), "run.yaml:5: optimizer: Input tag 'sgd'"),
        (("steps: 6", "steps: many"), "run.yaml:6: train.steps: Input should be a valid integer"),
        (("dtype: float32", "seed: 1\nseed: 2"), "run.yaml:9: seed is already set on line 8"),
        (("dtype: float32", "\tseed: 1"), "run.yaml:8: not valid YAML"),
        (("dtype: float32", "seed: &loop [*loop]"), "nested too deeply"),
        (("dtype: float32", "init_from: 2027-13-01"), "put quotes around"),
        (("dtype: float32", "init_from: no"), "run.yaml:8: init_from: YAML reads this as False"),
        (("run_dir:", "# run_dir:"), "run_dir: this key is required"),
        (("valid.jsonl", "absent.jsonl"), "absent.jsonl: no such file"),
        (("valid.jsonl", "broken.jsonl"), "broken.jsonl:2: not valid JSON"),
        (("heads: 2", "heads: 3"), "run.yaml:4: model: width 32 does not divide into 3 heads"),
        (("heads: 2", "heads: 4, kv_heads: 3"), "must be a multiple of kv_heads"),
        (("heads: 2", "head_size: 7"), "even head_size"),
        (("heads: 2", "vocab_size: 10"), "smaller than the tokenizer's"),
        (("width: 32, layers: 1, heads: 2", "width: 320000"), "shrink the model"),
        (("steps: 6", "micro_batch_size: 3"), "train.batch_size (8) must be a multiple"),
        (("dtype: float32", "mesh: {fsdp: 2}"), "needs 2 devices, but there are 1"),
        (("dtype: float32", "attention: cudnn"), "needs an NVIDIA GPU"),
    ],
)
def test_mistakes_exit_2_with_the_cause_and_write_nothing(run_file, capsys, change, cause):
    run_file.with_name("broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    run_file.write_text(run_file.read_text().replace(*change))
    status, output, errors = run(capsys, "train", run_file)
    assert (status, output) == (2, "")
    assert cause in errors
    assert not run_file.with_name("run").exists()


def test_a_mistake_in_an_override_names_the_override(run_file, capsys):
    assert "train.step=3: train.step: unknown" in run(capsys, "train", run_file, "train.step=3")[2]
    assert "key=value" in run(capsys, "train", run_file, "steps")[2]


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("configs/*.yaml")), ids=str)
def test_shipped_configs_load(path):
    assert llm.load_config(path).run_dir == f"runs/{path.stem}"


def test_help_does_not_import_jax():
    program = "import sys, llm.cli.main; sys.exit(bool({'jax', 'pydantic'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_run_killed_again_and_again_gives_the_unbroken_losses(run_file, tmp_path):
    """In real processes, with the default precision and a lane for each core."""
    overrides = ["train.steps=40", "checkpoint={every: 3, keep: 1}", "dtype=auto"]
    command = [sys.executable, "-m", "llm", "train", run_file, *overrides]
    subprocess.run([*command, f"run_dir={tmp_path}/unbroken"], check=True)
    metrics, delays = tmp_path / "run/metrics.jsonl", random.Random(0)
    for rows in (2, 9, 15, 24):
        with subprocess.Popen(command) as job:
            while not metrics.exists() or metrics.read_text().count("\n") < rows:
                assert job.poll() is None
                time.sleep(0.002)
            time.sleep(delays.random() * 0.05)
            job.kill()
    subprocess.run(command, check=True)
    resumed, unbroken = read_metrics(tmp_path / "run"), read_metrics(tmp_path / "unbroken")
    for name in ("step", "loss", "grad_norm"):
        assert column(resumed, name) == column(unbroken, name)


def test_an_override_reaches_into_a_type_that_was_given_alone(run_file):
    config = llm.load_config(run_file, ["objective=masked_lm", "objective.mask_rate=0.2"])
    assert (config.objective.type, config.objective.mask_rate) == ("masked_lm", 0.2)


@pytest.mark.parametrize("path", ["gpt2", "my/토크나이저.json"])
def test_an_override_reaches_into_a_path_that_was_given_alone(run_file, path):
    alone = [f"tokenizer={path}", "tokenizer.eos_token=END"]
    alone += [f"data.train={path}", "data.train.text_field=body"]
    whole = [f"tokenizer={{path: {path}, eos_token: END}}"]
    whole += [f"data.train={{path: {path}, text_field: body}}"]
    assert llm.load_config(run_file, alone) == llm.load_config(run_file, whole)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["run_dir=a/b", "run_dir.name=c"], "run_dir: 'a/b' has no keys"),
        (["dtype=float32", "dtype.bits=16"], "dtype: 'float32' has no keys"),
        (["seed=1e3", "seed.x=1"], "seed: '1e3' has no keys"),
        (["evaluate={lengths: 8, text: a/b}", "evaluate.text.x=1"], "text: 'a/b' has no keys"),
        (["tokenizer=gpt2", "tokenizer.type=bpe"], "tokenizer.type: unknown key"),
        (["tokenizer=gpt2", "tokenizer.vocab_size=300"], "either path .* or vocab_size"),
    ],
)
def test_an_override_that_does_not_fit_a_text_names_the_cause(run_file, overrides, cause):
    with pytest.raises(llm.UserError, match=cause):
        llm.load_config(run_file, overrides)
