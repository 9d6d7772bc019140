import json
import os
import signal
import sys
import time

import psutil
import pytest

import llm
from tests.checkpoint.test_damage import flip, largest_file
from tests.cluster.jobs import ends, finish, job, started, wait_for_rows
from tests.support import (
    STAGES,
    column,
    figures_of,
    read_metrics,
    sentences,
    train,
    write_jsonl,
    write_post_run,
)

LONG = "train.steps=100000", "checkpoint.every=3"


def assert_same_run(rows, expected):
    assert column(rows, "step") == column(expected, "step")
    for name in ("loss", "grad_norm"):
        assert column(rows, name) == pytest.approx(column(expected, name), rel=1e-4)
    for name in ("valid_loss", "valid_bits_per_byte"):
        assert rows[-1][name] == pytest.approx(expected[-1][name], rel=1e-4)


@pytest.mark.parametrize(
    ("processes", "cases"),
    [
        (2, [["dense", {"data": 2}], ["dense", {"context": 2}], ["moe", {"expert": 2}]]),
        (4, [["dense", {"fsdp": 2, "tensor": 2}], ["moe", {"expert": 2, "context": 2}]]),
    ],
)
def test_real_processes_give_one_devices_gradients(processes, cases):
    outputs, _ = finish(processes, json.dumps(cases), module="tests.cluster.gradients")
    assert [output.count("same") for output in outputs] == [len(cases)] * processes


@pytest.mark.parametrize("experts", ["null", "{count: 4, width: 16}"])
def test_a_mixture_resumes_on_other_hosts_and_meshes(run_file, tmp_path, experts):
    other = write_jsonl(tmp_path / "other.jsonl", sentences(25, seed=3))
    mixture = f"[{{path: {tmp_path}/train.jsonl, weight: 2}}, {{path: {other}, weight: 1}}]"
    settings = f"data.train={mixture}", f"model.experts={experts}", "model.dropout=0.1"
    unbroken = train(run_file, *settings, f"run_dir={tmp_path}/unbroken")
    finish(4, "train", run_file, *settings, "mesh={data: 2, expert: 2}")
    assert_same_run(read_metrics(tmp_path / "run"), unbroken)
    mesh = "mesh={context: 2, tensor: 2}"  # a row is split between the processes
    finish(2, "train", run_file, *settings, mesh, "--from-step=2", JAX_NUM_CPU_DEVICES="2")
    assert_same_run(read_metrics(tmp_path / "run"), unbroken)
    assert_same_run(train(run_file, *settings, from_step=4), unbroken)


def test_hosts_share_the_tokenizing_and_the_rows_through_a_bucket(run_file, tmp_path):
    alone = train(run_file)
    outputs, errors = finish(
        *(2, "train", run_file, "run_dir=fake://b", "mesh={fsdp: 2}", "--json"),
        each=lambda n: {"ROPEWALK_CACHE": str(tmp_path / f"host-{n}")},
        FAKE_BUCKETS=str(tmp_path),
        SPY="",
    )
    assert_same_run(read_metrics(tmp_path / "b"), alone)
    assert (json.loads(outputs[0])["step"], outputs[1]) == (6, "")
    chunks, rows = (
        [text.count(f"<{name}>") for text in errors] for name in ("_encode", "packed_row")
    )
    assert min(chunks) >= 4 and max(chunks) - min(chunks) <= 2
    assert rows[0] == rows[1] == 4 * (1 + 6 + 2)  # to compile, train, validate and count bytes
    saved = [llm.checkpoint.sources.open_source(tmp_path / name) for name in ("b", "run")]
    assert saved[0].manifest.run["data"] == saved[1].manifest.run["data"]
    assert [len(list(tmp_path.glob(f"host-{n}/buckets/*/tokens-*.bin"))) for n in (0, 1)] == [2, 2]


def test_sigterm_to_one_saves_on_all_and_damage_is_met_by_all(run_file, tmp_path):
    settings = *LONG, "mesh={fsdp: 2}"
    with job(2, "train", run_file, *settings) as workers:
        wait_for_rows(tmp_path / "run", 7, workers[0])
        for _ in range(50):  # schedulers repeat it
            workers[1].terminate()
            time.sleep(0.05)
        statuses, _, errors = ends(workers)
    step = read_metrics(tmp_path / "run")[-1]["step"]
    assert statuses == [143, 143] and f"saved step {step};" in errors[0]
    (folder,) = tmp_path.glob(f"run/checkpoints/{step:07}/arrays/optimizer/ocdbt.process_1")
    flip(largest_file(folder), 20_001)
    _, errors = finish(2, "train", run_file, *settings, f"train.steps={step}")
    assert f"{step:07} is damaged" in errors[0] and "falling back" in errors[0]


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "RuntimeError: a cosmic ray"), ("hang", "has been in step")]
)
def test_a_worker_that_raises_or_hangs_ends_the_job_with_the_cause(run_file, fault, cause):
    faults = [{}, {"FAULT": fault}]
    with job(
        2, "train", run_file, *LONG, each=faults.__getitem__, ROPEWALK_TIMEOUT="15"
    ) as workers:
        statuses, _, errors = ends(workers)
    assert statuses == [70, 70]
    assert all(cause in text for text in errors), errors


@pytest.mark.parametrize(("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_killed_or_stopped_worker_ends_the_job(run_file, tmp_path, victim, number):
    with job(2, "train", run_file, *LONG, ROPEWALK_TIMEOUT="15") as workers:
        wait_for_rows(tmp_path / "run", 7, workers[0])
        workers[victim].send_signal(number)
        (status,), _, _ = ends([workers[1 - victim]])
    assert status not in (0, 1, 2)


def test_processes_that_differ_are_told_so(run_file, tmp_path):
    for n in (0, 1):
        (tmp_path / f"home-{n}").mkdir()
    homes = [{"HOME": str(tmp_path / f"home-{n}")} for n in (0, 1)]
    with job(2, "train", run_file, "run_dir=~/run", each=homes.__getitem__) as workers:
        statuses, _, errors = ends(workers)
    assert statuses == [2, 2]
    assert all("shared file system" in text and "Traceback" not in text for text in errors)


def test_launch_listens_on_loopback_restarts_and_saves_on_sigterm(run_file, tmp_path):
    command = [
        sys.executable,
        "-m",
        "llm",
        "launch",
        "--processes=2",
        "--restarts=1",
        run_file,
        *LONG,
    ]
    with started([command], [{}]) as (launcher,):
        wait_for_rows(tmp_path / "run", 20, launcher)
        workers = psutil.Process(launcher.pid).children()
        addresses = {c.laddr.ip for worker in workers for c in worker.net_connections("inet")}
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
        with pytest.raises(llm.UserError, match="another job"):
            train(run_file, *LONG)
        os.kill(workers[1].pid, signal.SIGKILL)
        psutil.wait_procs(workers, 60)
        wait_for_rows(tmp_path / "run", len(read_metrics(tmp_path / "run")) + 5, launcher)
        launcher.terminate()
        (status,), _, (errors,) = ends([launcher])
    assert status == 143
    for line in ("was ended by SIGKILL", "restart 1 of 1", "[0] resuming after", "[0] saved step"):
        assert line in errors
    assert "[Gloo] Rank" not in errors
    steps = column(read_metrics(tmp_path / "run"), "step")
    assert steps == list(range(1, len(steps) + 1))


def test_generation_over_two_processes(run_file, tmp_path):
    train(run_file)
    options = "--prompt=The cat", "--max-new-tokens=6", "--dtype=float32", "--json"
    outputs, _ = finish(2, "generate", tmp_path / "run", *options)
    report = json.loads(outputs[0])
    (alone,) = llm.load(tmp_path / "run", "float32").generate(
        "The cat", max_new_tokens=6, seed=report["seed"]
    )
    assert report["outputs"][0]["token_ids"] == alone.token_ids


def test_a_sweep_over_two_processes(run_file, tmp_path):
    train(run_file)
    (text := tmp_path / "long.txt").write_text("The cat sees the moon. " * 200)
    options = {
        "tasks": "perplexity,passkey",
        "text": text,
        "length": 256,
        "rope": "yarn",
        "samples": 1,
    }
    arguments = [f"--{name}={value}" for name, value in options.items()]
    outputs, _ = finish(
        2,
        "eval",
        "sweep",
        tmp_path / "run",
        *arguments,
        f"--output={tmp_path}/out",
        "--dtype=float32",
        "--json",
    )
    scored, retrieved = json.loads(outputs[0])["results"]
    model = llm.load(tmp_path / "run", "float32", rope="yarn", factor=16)
    alone = llm.retrieval(model, ["perplexity", "passkey"], 256, text=text, samples=1)["results"]
    assert scored["loss"] == pytest.approx(alone[0]["loss"], rel=1e-5)
    assert retrieved["worst"] == alone[1]["worst"]
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.parametrize(("stage", "mesh"), [("dpo", "data"), ("grpo", "data"), ("ppo", "fsdp")])
def test_post_training_runs_and_resumes_on_two_processes(tmp_path, stage, mesh):
    run_file = write_post_run(tmp_path)
    # Half of the replies earn this reward. With none, Adam would magnify the gradient's rounding.
    objective = STAGES[stage].replace("pattern: w9", "pattern: 'w1[0-4]'")
    alone = figures_of(train(run_file, objective, f"run_dir={tmp_path}/alone"))
    assert min(column(alone, "grad_norm")) > 0.01
    command = 2, "train", run_file, objective, f"mesh.{mesh}=2"
    finish(*command)
    together = figures_of(read_metrics(tmp_path / "run"))
    assert together == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in alone]
    finish(*command, "--from-step=2")
    assert figures_of(read_metrics(tmp_path / "run")) == together
