"""The scripts in launch/. These need root, Slurm, Open MPI, iproute2 and ShellCheck."""

import json
import os
import subprocess

import kubernetes_validate
import pytest
import yaml

from llm.cluster import membership
from tests.cluster.jobs import PATIENCE, ROOT, ends, environment, started, wait_for_rows
from tests.cluster.test_processes import LONG, assert_same_run
from tests.support import read_metrics, train

APART = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


def run(*command, folder, **changes):
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment(**changes),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_across_two_network_namespaces(run_file, tmp_path):
    script = ROOT / "tests/cluster/two_hosts.sh"
    output = run(*APART, "bash", script, run_file, "mesh={fsdp: 2}", folder=tmp_path)
    assert int(output.split()[-1]) > 6 * 29_280 * 4  # each step, the weights crossed the cable
    assert len(list(tmp_path.glob("run/tokens/*/index.json"))) == 2
    assert_same_run(read_metrics(tmp_path / "run"), train(run_file, f"run_dir={tmp_path}/alone"))


def test_under_slurm_with_a_requeue(run_file, tmp_path):
    settings = "train.steps=150", "checkpoint.every=999", "optimizer.learning_rate=1e-3"
    script = ROOT / "tests/cluster/one_node_slurm.sh"
    output = run(*APART, "bash", script, run_file, *settings, "mesh={data: 2}", folder=tmp_path)
    for text in ("JobState=COMPLETED", "Restarts=1", "0: saved step", "0: resuming after step"):
        assert text in output
    alone = train(run_file, *settings, f"run_dir={tmp_path}/alone")
    assert_same_run(read_metrics(tmp_path / "run"), alone)


def test_under_mpirun_which_saves_on_sigterm(run_file, tmp_path):
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    script = [*alone, ROOT / "launch/mpirun.sh", "localhost,localhost", run_file]
    with started([[*script, *LONG]], [as_root]) as (shell,):
        wait_for_rows(tmp_path / "run", 2, shell)
        shell.terminate()
        _, _, (errors,) = ends([shell])
    assert f"saved step {read_metrics(tmp_path / 'run')[-1]['step']};" in errors
    output = run(
        *script, f"run_dir={tmp_path}/b", "mesh={tensor: 2}", "--json", folder=tmp_path, **as_root
    )
    assert json.loads(output)["step"] == 6
    assert_same_run(read_metrics(tmp_path / "b"), train(run_file, f"run_dir={tmp_path}/alone"))


def test_the_scripts_pass_shellcheck():
    assert run("shellcheck", *ROOT.glob("launch/*.sh"), folder=ROOT) == ""


def test_the_jobset_is_valid_and_its_pods_find_each_other():
    jobset = yaml.safe_load((ROOT / "launch/jobset.yaml").read_text())
    name, (nodes,) = jobset["metadata"]["name"], jobset["spec"]["replicatedJobs"]
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}} | nodes["template"]
    kubernetes_validate.validate(job, "1.32", strict=True)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    count = job["spec"]["completions"]
    assert job["spec"]["parallelism"] == count
    for index in range(count):
        variables = {each["name"]: each.get("value", str(index)) for each in container["env"]}
        first_pod = f"{name}-{nodes['name']}-0-0.{name}:29500"
        assert membership.find(variables)[:3] == (first_pod, count, index)


@pytest.mark.parametrize("override", ["seed=1", "run_dir=a b'; touch $(echo hacked) \"`ls`"])
def test_the_tpu_script_passes_arguments_as_text(run_file, tmp_path, override):
    """`gcloud` takes a folder for the worker, and `make` installs a program that reports."""
    worker, programs = tmp_path / "worker", tmp_path / "bin"
    stand_ins = {
        "gcloud": f'cd {worker}; if [ "$4" = scp ]; then cp "$5" "$6" .; else eval "$7"; wait; fi',
        "make": f"mkdir -p ropewalk/.venv/bin; cp {programs}/report ropewalk/.venv/bin/ropewalk",
        "report": 'printf "%s\\n" "$ROPEWALK_CLUSTER" "$@"',
    }
    worker.mkdir()
    programs.mkdir()
    for name, text in stand_ins.items():
        (programs / name).write_text(f"#!/bin/bash\n{text}\n")
        (programs / name).chmod(0o755)
    command = ROOT / "launch/tpu.sh", "zone", "a,b", run_file, override
    path = f"{programs}:{os.environ['PATH']}"
    assert run(*command, folder=tmp_path, PATH=path, DRY_RUN="1").count("--worker all") == 6
    assert not list(worker.iterdir())
    run(*command, folder=tmp_path, PATH=path)
    assert (worker / "ropewalk.log").read_text().splitlines() == [
        "gcetpu",
        "train",
        "run.yaml",
        override,
    ] * 2
    assert (worker / "run.yaml").read_text() == run_file.read_text()
    assert (worker / "ropewalk/pyproject.toml").exists()
