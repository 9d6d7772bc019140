import json
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest

import llm
from llm.training.reference import Reference
from tests.cli.test_main import figures, run
from tests.support import STAGES, column, figures_of, read_metrics, train, write_post_run

QUESTION = [{"role": "user", "content": "w20 w21"}]


@pytest.fixture
def run_file(tmp_path):
    return write_post_run(tmp_path)


@pytest.mark.parametrize(
    ("stage", "lora"), [*((stage, "null") for stage in STAGES), ("dpo", "{}"), ("ppo", "{}")]
)
def test_a_resume_is_exact(run_file, stage, lora):
    unbroken = figures_of(train(run_file, STAGES[stage], f"lora={lora}"))
    assert figures_of(train(run_file, STAGES[stage], f"lora={lora}", from_step=2)) == unbroken
    assert any(name.startswith("initial_valid") for name in unbroken[0])
    if stage in ("grpo", "ppo"):
        assert unbroken[0]["kl"] == pytest.approx(0, abs=1e-5) and unbroken[-1]["kl"]


def test_dpo_scores_with_its_reference_once(run_file, tmp_path, monkeypatch):
    rows = train(run_file, STAGES["dpo"], "train.steps=6")
    assert rows[0]["loss"] == pytest.approx(0.693147, abs=1e-6) and rows[0]["accuracy"] == 0.5
    assert rows[-1]["loss"] < 0.6 and rows[-1]["valid_accuracy"] == 1 and rows[-1]["margin"] > 0
    stored = {path: path.read_bytes() for path in tmp_path.glob("run/reference/*")}
    with monkeypatch.context() as patch:
        patch.delattr(Reference, "measure")
        again = train(run_file, STAGES["dpo"], "train.steps=6", from_step=2)
    assert column(again) == column(rows) and len(stored) == 2
    assert {path: path.read_bytes() for path in stored} == stored
    for path in stored:  # so they come from init_from again, and not from the policy
        path.write_bytes(stored[path][:-30])
    assert column(train(run_file, STAGES["dpo"], "train.steps=6", from_step=2)) == column(rows)


def test_the_reference_is_where_the_run_began(run_file, tmp_path):
    first = STAGES["sft"], f"run_dir={tmp_path}/sft"
    second = STAGES["grpo"], f"init_from={tmp_path}/sft"
    train(run_file, *first)
    unbroken = figures_of(train(run_file, *second))
    train(run_file, *first, "train.steps=6")
    assert figures_of(train(run_file, *second, from_step=2)) == unbroken
    shutil.rmtree(tmp_path / "sft/checkpoints/0000004")
    with pytest.raises(llm.UserError, match="no longer holds the weights"):
        train(run_file, *second, from_step=2)
    assert figures_of(read_metrics(tmp_path / "run")) == unbroken


def test_grpo_learns_and_shows_what_it_does(run_file, tmp_path):
    second = "{type: pattern, name: other, pattern: w10, weight: 0}"
    rewards = f"objective.rewards=[{{type: pattern, pattern: w9}}, {second}]"
    rows = train(
        run_file,
        STAGES["grpo"],
        rewards,
        "train.steps=20",
        "train.batch_size=32",
        "checkpoint.every=20",
    )
    assert rows[-1]["valid_reward"] > 0.8 > 0.4 > rows[0]["reward"]
    assert column(rows, "reward") == column(rows, "reward_pattern")
    assert not any(column(rows, "clip_fraction"))
    wanted = {"kl", "entropy", "length", "truncated", "valid_kl", "valid_reward_other"}
    assert wanted < rows[-1].keys() and 0 < rows[0]["entropy"] < math.log(40)
    kept = sorted(tmp_path.glob("run/rollouts/*"))
    assert [int(path.stem) for path in kept] == [1, 10, 20]
    samples = [json.loads(line) for line in kept[0].read_text().splitlines()]
    assert [each["reward"] for each in samples] == [
        float("w9" in each["reply"]) for each in samples
    ]
    assert np.mean(column(samples, "length")) == rows[0]["length"]


def test_a_kl_limit_saves_and_stops(run_file, tmp_path):
    settings = (
        STAGES["grpo"],
        "train.steps=9",
        "checkpoint.every=100",
        "optimizer.learning_rate=0.1",
    )
    for _ in range(2):  # and does not creep on
        with pytest.raises(llm.Diverged, match=r"above objective\.kl_limit"):
            train(run_file, *settings, "objective.kl_limit=0.5")
        *before, last = column(read_metrics(tmp_path / "run"), "kl")
        assert max(before) <= 0.5 < last
    assert [int(path.name) for path in tmp_path.glob("run/checkpoints/0*")] == [len(before) + 1]
    assert (tmp_path / f"run/rollouts/{len(before) + 1:08}.jsonl").exists()
    assert len(train(run_file, *settings)) == 9


def test_from_a_reward_model_to_ppo(run_file, tmp_path):
    rows = train(run_file, STAGES["reward_model"], f"run_dir={tmp_path}/judge", "train.steps=10")
    assert rows[0]["loss"] == pytest.approx(math.log(2)) and rows[-1]["valid_accuracy"] == 1
    judge = llm.load(tmp_path / "judge", "float32")
    talks = [[*QUESTION, {"role": "assistant", "content": text}] for text in ("w20 w9", "w10")]
    good, bad = scores = judge.score(talks)
    assert good > bad and bad == pytest.approx(
        judge.logits([[1, 3, 20, 21, 2, 4, 10, 2]])[0, -1, 0]
    )
    exported = llm.convert(tmp_path / "judge", tmp_path / "hf", to="hf")
    assert llm.load(exported, "float32").score(talks) == pytest.approx(scores)
    with pytest.raises(llm.UserError, match="cannot generate"):
        judge.generate("w7")
    with pytest.raises(llm.UserError, match="is a reward model"):
        train(run_file, STAGES["sft"], f"init_from={exported}")
    settings = STAGES["ppo"], f"objective.rewards={{type: model, path: {exported}}}"
    rows = train(
        run_file, *settings, "train.steps=12", "train.batch_size=32", "checkpoint.every=12"
    )
    assert rows[-1]["valid_reward"] > rows[0]["initial_valid_reward"] + 0.5
    assert llm.load(tmp_path / "run").generate([QUESTION], max_new_tokens=2)[0].token_ids
    shutil.rmtree(exported)
    llm.convert(tmp_path / "judge/checkpoints/0000002", exported)
    with pytest.raises(llm.UserError, match="the reward model, or its dtype, is not the same"):
        train(run_file, *settings, "train.steps=13", "train.batch_size=32")


def test_with_a_lane_for_each_core(run_file, tmp_path):
    """In a real process, where the sampler and the judge have one device and training has all."""
    train(run_file, STAGES["reward_model"], f"run_dir={tmp_path}/judge")
    judge = f"objective.rewards={{type: model, path: {tmp_path}/judge}}"
    settings = STAGES["ppo"], judge, "lora.quantize=int8", "dtype=auto"
    command = [sys.executable, "-m", "llm", "train", run_file, *settings]
    subprocess.run(command, check=True)
    unbroken = figures_of(read_metrics(tmp_path / "run"))
    subprocess.run([*command, "--from-step=2"], check=True)
    assert figures_of(read_metrics(tmp_path / "run")) == unbroken
    assert unbroken[0]["kl"] == pytest.approx(0, abs=1e-5)


def test_a_reward_that_fails_loses_no_step(run_file, tmp_path):
    code = "left = [1] * 28\ndef judge(reply, row):\n    return left.pop() if left else exit()\n"
    (tmp_path / "own.py").write_text(code)
    reward = f"objective.rewards={{type: python, function: '{tmp_path}/own.py:judge'}}"
    with pytest.raises(llm.UserError, match=r"the reward python failed on .*SystemExit"):
        train(run_file, STAGES["grpo"], reward, "objective.valid_fraction=0")
    assert sorted(int(path.name) for path in tmp_path.glob("run/checkpoints/0*")) == [2, 3]


@pytest.mark.parametrize("case", ["mixtral", "gemma2"])
def test_the_reference_is_the_policy_at_first_in_bfloat16_too(tmp_path, case):
    run_file, settings = write_post_run(tmp_path, case), ["dtype=bfloat16", "train.steps=1"]
    assert train(run_file, "objective=dpo", *settings)[0]["loss"] == pytest.approx(
        0.693147, abs=1e-6
    )


def test_a_new_model_learns_to_chat(tmp_path):
    rows = [{"instruction": f"Say {word}.", "output": word} for word in ("rope", "knot", "sail")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "run.yaml").write_text(f"""\
run_dir: {tmp_path}/run
data: {{train: {tmp_path}/rows.json}}
objective: sft
tokenizer: {{vocab_size: 300}}
model: {{width: 32, layers: 1, heads: 2}}
optimizer: {{learning_rate: 1e-2}}
train: {{steps: 80, batch_size: 2, seq_len: 128}}
""")
    train(tmp_path / "run.yaml")
    exported = llm.convert(tmp_path / "run", tmp_path / "hf", to="hf")
    (reply,) = llm.load(exported).generate("Say knot.", chat=True, temperature=0)
    assert (reply.text, reply.stopped) == ("knot", True)


def test_the_commands_that_show_data(run_file, capsys):
    shown = figures(capsys, "data", "show", run_file, "objective=dpo", "--row", 2)
    assert shown["place"].endswith("rows.jsonl:2")
    assert shown["sequences"][1]["ids"] == [1, 3, 13, 14, 2, 4, 10, 11, 2]
    assert shown["sequences"][1]["trained"] == [False] * 6 + [True] * 3
    assert "trained w12|w9|</s>" in run(capsys, "data", "show", run_file, "objective=sft")[1]
    assert (
        "left out, too long"
        in run(capsys, "data", "show", run_file, "objective=sft", "train.seq_len=4")[1]
    )
    stores = figures(capsys, "data", "prepare", run_file, STAGES["sft"])["stores"]
    assert sum(column(stores, "examples")) == 26


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["objective={type: grpo, group_size: 3}"], "multiple of objective.group_size"),
        (["objective=grpo"], "must hold a prompt and objective.max_new_tokens"),
        (["objective=ppo"], "objective.rewards: this key is required"),
        ([STAGES["grpo"], "objective.rewards=[exact, exact]"], "give each a name"),
        ([STAGES["grpo"], "objective.rewards={type: pattern, pattern: (}"], "not a regular"),
        ([STAGES["ppo"], "objective.rewards={type: model, path: MODEL}"], "is no reward model"),
        ([STAGES["sft"], "data.valid=x"], "either data.valid or"),
        ([STAGES["sft"], "objective.valid_fraction=1e-9"], "leaves it no prompt"),
        ([STAGES["sft"], "objective.chat_template=absent.jinja"], "absent.jinja"),
        ([STAGES["ppo"], "rope={type: dynamic, factor: 2, original_length: 8}"], "changes within"),
        (["objective=sft", "lora={}", "init_from=null"], "name it in init_from"),
    ],
)
def test_mistakes(run_file, tmp_path, overrides, cause):
    with pytest.raises(llm.UserError, match=cause):
        train(run_file, *(each.replace("MODEL", str(tmp_path / "llama")) for each in overrides))
    assert not (tmp_path / "run").exists()


def test_default_rates_suit_the_objective(run_file):
    def rate(*overrides):
        return llm.load_config(run_file, overrides).optimizer.learning_rate

    assert llm.load_config(run_file, ["objective=grpo", "train={}"]).train.batch_size == 64
    assert rate("objective=dpo") == 1e-2
    assert rate("objective=dpo", "optimizer={}") == 1e-6
    assert rate("objective=sft", "optimizer=muon", "lora={}") == 2e-4
