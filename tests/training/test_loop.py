import json
import math
import os
import shutil
import signal

import filelock
import jax
import numpy as np
import pytest
from tensorboardX.proto import event_pb2

import llm
from llm import hardware
from llm.errors import Interrupted
from llm.training import loop
from llm.training.metrics import MetricsLog
from llm.training.optimizer import WarmupStableDecay
from tests import reference
from tests.support import column, read_metrics, sentences, train, write_jsonl


def saved_steps(run_file):
    return sorted(int(path.name) for path in run_file.parent.glob("run/checkpoints/0*"))


def interrupt_at(monkeypatch, step):
    write = MetricsLog.write

    def write_then_signal(self, row):
        write(self, row)
        if row["step"] == step:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(MetricsLog, "write", write_then_signal)


def test_a_run_learns_reports_and_generates(run_file):
    rows = train(run_file, "train.steps=80", "checkpoint.every=99", "validation.every=40")
    assert column(rows, "step") == list(range(1, 81))
    assert [row["step"] for row in rows if "valid_loss" in row] == [40, 80]
    assert rows[-1]["valid_loss"] < 1.5 < 5 < rows[0]["loss"]
    assert min(column(rows, "tokens_per_second") + column(rows, "grad_norm")) > 0
    run = run_file.parent / "run"
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    (events,) = run.glob("tensorboard/events*")
    last = event_pb2.Event()
    last.summary.value.add(tag="loss", simple_value=rows[-1]["loss"])
    assert last.summary.SerializeToString() in events.read_bytes()
    (result,) = llm.load(run).generate("The old sailor", temperature=0)
    assert result.stopped
    assert "The old sailor" + result.text in sentences(2000)


def test_validation_equals_the_reference_on_each_document(run_file):
    rows = train(run_file, "train.seq_len=256", "train.steps=2")  # one row, and seven of padding
    model, texts = llm.load(run_file.parent / "run", dtype="float32"), sentences(9, seed=1)
    documents = [[*model.tokenizer.encode(text), model.tokenizer.eos_id] for text in texts]
    nats = np.hstack([reference.nats(model.config, model.params, d[:-1], d[1:]) for d in documents])
    assert rows[-1]["valid_loss"] == pytest.approx(nats.mean(), rel=1e-5)
    bits = nats.sum() / math.log(2) / len("".join(texts))
    assert rows[-1]["valid_bits_per_byte"] == pytest.approx(bits, rel=1e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_sigterm_saves_and_the_resume_is_exact(run_file, tmp_path, monkeypatch, optimizer):
    kind = f"optimizer.type={optimizer}"
    unbroken = train(run_file, kind, f"run_dir={tmp_path}/unbroken")
    interrupt_at(monkeypatch, 2)
    with pytest.raises(Interrupted, match="saved step 3"):
        train(run_file, kind)
    assert column(train(run_file, kind)) == column(unbroken)


def test_8_devices_equal_one_and_a_run_may_change_its_mesh(run_file, use_devices, capsys):
    one = train(run_file)
    use_devices(8)
    eight = train(run_file, "mesh={data: 2, fsdp: 4}", from_step=2)
    assert "changed: mesh.fsdp was unset and is now 4" in capsys.readouterr().err
    fresh = train(run_file, f"run_dir={run_file.parent}/fresh")
    for name in ("loss", "grad_norm"):
        assert column(eight, name) == pytest.approx(column(one, name), rel=1e-4)
        assert column(fresh, name) == pytest.approx(column(one, name), rel=1e-4)


def test_going_back_and_skipping_batches_loses_nothing(run_file):
    first = train(run_file)
    with pytest.raises(llm.UserError, match="--from-step"):
        train(run_file, "train.skip_batches=[[3,4]]")
    with pytest.raises(llm.UserError, match="it has: 2, 4, 6"):
        train(run_file, from_step=3)
    run = run_file.parent / "run"
    shutil.copytree(run / "checkpoints/0000006", run / "checkpoints/best")
    second = train(run_file, "train.skip_batches=[[3,4]]", from_step=2)
    assert column(second, "batch") == [1, 2, 5, 6, 7, 8]
    assert second[:2] == first[:2]
    assert second[2]["loss"] != first[2]["loss"]
    assert {path.name for path in run.glob("set_aside/*/*")} == {"0000004", "0000006", "best"}
    discarded = (run / "metrics.discarded.jsonl").read_text().splitlines()
    assert list(map(json.loads, discarded)) == first[2:]


def test_a_finished_run_stays_finished_or_extends(run_file):
    constant = "optimizer.schedule={warmup_steps: 0, final_fraction: 1}"
    first = train(run_file, constant)
    assert train(run_file, constant) == first
    longer = train(run_file, constant, "train.steps=9", f"run_dir={run_file.parent}/longer")
    assert column(train(run_file, constant, "train.steps=9")) == column(longer)


def test_other_changes_are_refused_with_the_reason(run_file, tmp_path):
    rows = train(run_file)
    other = write_jsonl(tmp_path / "other.jsonl", sentences(60, seed=5))
    causes = {
        "optimizer.learning_rate=0.5": "optimizer.learning_rate was 0.01 and is now 0.5",
        "model.layers=2": "model.layers was 1 and is now 2",
        "seed=1": "seed was 0",
        "train.steps=3": "past train.steps",
        f"data.train={other}": "training data",
    }
    for override, cause in causes.items():
        with pytest.raises(llm.UserError, match=cause):
            train(run_file, override)
    moved = (tmp_path / "train.jsonl").rename(tmp_path / "moved.jsonl")
    assert train(run_file, f"data.train={moved}") == rows


def test_init_from_takes_the_weights_and_keeps_them_tied(run_file, tmp_path):
    rows = train(run_file)
    tuned = train(
        run_file, f"init_from={tmp_path}/run", f"run_dir={tmp_path}/b", "model={}", "tokenizer={}"
    )
    assert tuned[0]["loss"] < rows[-2]["loss"]
    assert "unembedding" not in llm.load(tmp_path / "b").params


@pytest.mark.parametrize(("step", "cause"), [(3, "at step 4"), (4, "update is not finite")])
def test_divergence_leaves_the_good_checkpoint(run_file, monkeypatch, step, cause):
    monkeypatch.setattr(WarmupStableDecay, "factor", lambda _, n, __: math.inf if n == step else 1)
    with pytest.raises(llm.Diverged, match=cause):
        train(run_file, "checkpoint.keep=1")
    assert saved_steps(run_file) == [2]
    assert np.isfinite(llm.load(run_file.parent / "run").logits([[3, 4]])).all()


def test_retention(run_file):
    train(run_file, "train.steps=9", "checkpoint={every: 1, keep: 2, keep_every: 3}")
    assert saved_steps(run_file) == [3, 6, 8, 9]


def test_an_unfinished_checkpoint_is_not_the_latest(run_file, monkeypatch):
    unbroken = train(run_file, f"run_dir={run_file.parent}/unbroken")
    start_writing = loop.start_writing

    def disk_fills(folder, **details):
        finish = start_writing(folder, **details)

        def fail():
            finish()
            raise OSError("no space left")

        return fail if details["step"] == 4 else finish

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(loop, "start_writing", disk_fills)
        train(run_file, "checkpoint.keep=1")
    assert saved_steps(run_file) == [2]
    with (run_file.parent / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert column(train(run_file, "checkpoint.keep=1")) == column(unbroken)


def test_checkpoints_copied_in_are_used_and_never_deleted(run_file, tmp_path, capsys):
    original = train(run_file, f"run_dir={tmp_path}/original")
    source, target = tmp_path / "original/checkpoints", tmp_path / "run/checkpoints"
    shutil.copytree(source / "0000002", target / "0000002")
    shutil.copytree(source / "0000004", target / "0000003")
    (target / "0000003/ropewalk.json").unlink()
    assert column(train(run_file, "checkpoint.keep=1")) == column(original)[2:]
    assert saved_steps(run_file) == [2, 3, 6]
    assert "0000003 has no ropewalk.json" in capsys.readouterr().err


def test_two_jobs_cannot_share_a_run_folder(run_file, tmp_path):
    with filelock.FileLock(tmp_path / "run/.lock"), pytest.raises(llm.UserError, match="another"):
        train(run_file)


def test_the_profiler_switch(run_file, tmp_path):
    train(run_file, "profile=true")
    assert list(tmp_path.glob("run/profile/**/*.xplane.pb"))
    assert len(read_metrics(tmp_path / "run")) == 6


def test_a_folder_of_data_leaves_out_validation_files_and_the_runs_own(run_file, tmp_path):
    named = train(run_file, f"run_dir={tmp_path}/.named")
    pattern = f"data.train={tmp_path}/**/*.jsonl"
    assert column(train(run_file, pattern)) == column(named)
    assert column(train(run_file, pattern, from_step=2)) == column(named)


def test_the_choices_for_accelerators_give_the_same_losses(run_file, tmp_path, monkeypatch):
    on_cpu = train(run_file, "train.seq_len=200", f"run_dir={tmp_path}/cpu")
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    monkeypatch.setattr(hardware, "compiler_options", lambda hoist: {})
    jax.clear_caches()
    assert column(train(run_file, "train.seq_len=200")) == pytest.approx(column(on_cpu), rel=1e-4)
    jax.clear_caches()


def test_a_restarted_job_goes_back_only_once(run_file, monkeypatch, capsys):
    train(run_file)
    monkeypatch.setenv("ROPEWALK_JOB", "17")
    for expected in ("resuming after step 2", "the run is finished"):
        train(run_file, from_step=2)
        assert expected in capsys.readouterr().err


def test_a_full_disk_under_tensorboard_is_an_error(run_file, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("tensorboardX.record_writer.RecordWriter.flush", full)
    with pytest.raises(OSError, match="No space"):
        train(run_file)


def test_data_that_is_only_the_runs_own_output_is_refused(run_file, tmp_path):
    (tmp_path / "run").mkdir()
    write_jsonl(tmp_path / "run/metrics.jsonl", ["a"])
    with pytest.raises(llm.UserError, match="only what the run itself wrote"):
        train(run_file, f"data.train={tmp_path}/run")
