import shlex
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import llm
from llm import hardware
from llm.accelerators import ACCELERATORS
from llm.model.config import ModelConfig
from llm.model.cost import attention_flops
from llm.sharding import MeshConfig, build_mesh
from llm.tokens import RowShape
from llm.training import execution, remedies
from llm.training.rehearsal import _groups
from llm.training.step import Trainer
from tests.cli.test_main import figures, run
from tests.support import REFERENCES

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize(("kv_heads", "kib"), [(32, 512), (8, 128), (1, 16)])
def test_the_kv_calculator(kv_heads, kib):
    plan = llm.plan(CONFIGS / "llama3-8b.yaml", overrides=[f"model.kv_heads={kv_heads}"])
    assert plan["kv_cache_bytes_per_token"] == kib * 1024


@pytest.mark.parametrize(
    ("name", "devices", "total", "active"),
    [
        ("llama3-8b", 64, 8_030_261_248, 8_030_261_248),
        ("llama3-70b", 256, 70_553_706_496, 70_553_706_496),
        ("mixtral-8x7b", 128, 46_702_792_704, 12_879_925_248),
    ],
)
def test_the_pod_configs(capsys, name, devices, total, active):
    plan = figures(capsys, "plan", CONFIGS / f"{name}.yaml", "--devices", devices)
    assert (plan["parameters"], plan["active_parameters"]) == (total, active)
    assert plan["flops_6nd"] == 6.0 * active * plan["tokens"] < plan["flops"]
    assert plan["compute_optimal_tokens"] == 20 * active
    times = [option["step_seconds"] for option in plan["ranking"]]
    assert times == sorted(times) and plan["best"] == plan["ranking"][0]
    assert plan["best"]["memory"]["state"] == pytest.approx(12 * total / devices, rel=1e-3)


@pytest.mark.parametrize("name", ACCELERATORS)
def test_each_accelerator_and_the_overrides_that_it_prints(name):
    best = llm.plan(CONFIGS / "llama3-8b.yaml", name, 64)["best"]
    pinned = shlex.split(best["overrides"])
    assert llm.plan(CONFIGS / "llama3-8b.yaml", name, 64, pinned)["ranking"] == [best]


@pytest.mark.parametrize("case", ["llama", "mixtral", "bert", "t5"])
def test_a_bare_hugging_face_config(capsys, tmp_path, case):
    (tmp_path / "config.json").write_text((REFERENCES / case / "config.json").read_text())
    weights = jax.tree.leaves(llm.load(REFERENCES / case).params)
    assert figures(capsys, "plan", tmp_path)["parameters"] == sum(x.size for x in weights)
    assert "accelerator-hours" in run(capsys, "plan", tmp_path / "config.json")[1]


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--devices=1"], 0, "Nothing fits"),
        (["--hardware=TPU-v5p"], 0, "8 x TPU v5"),
        (["--hardware=v100"], 2, "choose from a100"),
        (["--devices=0"], 2, "1 to 65,536 devices"),
        (["--devices=7"], 2, "train.batch_size (512) must be a multiple"),
        (["mesh.fsdp=4"], 2, "needs 4 devices, but there are 8"),
        (["mesh.context=8", "train.seq_len=1000"], 2, "multiple of twice mesh.context"),
        (["--hardware=v4", "--compile"], 2, "only h100"),
    ],
)
def test_what_cannot_be_done_is_said(capsys, arguments, status, text):
    actual, *printed = run(capsys, "plan", CONFIGS / "llama3-8b.yaml", *arguments)
    assert actual == status and text in "".join(printed)


def test_windowed_attention_counts_its_band():
    model = ModelConfig(layers=2, window=100, global_layers=(1,))
    distance = np.arange(1000)[:, None] - np.arange(1000)
    pairs = (distance >= 0).sum() + ((distance >= 0) & (distance < 100)).sum()
    assert attention_flops(model, RowShape(1000, 1000)) == pytest.approx(12 * pairs * 384, rel=2e-3)


def test_training_takes_the_planners_choice(use_devices, monkeypatch):
    use_devices(8)
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    monkeypatch.setattr(hardware, "accelerator", lambda: ACCELERATORS["h100"])
    config = llm.load_config(CONFIGS / "llama3-8b.yaml", ["dtype=bfloat16"])
    chosen = execution.plan(config, config.model)
    assert " ".join(remedies.overrides(chosen.strategy)) == llm.plan(config)["best"]["overrides"]
    assert chosen.mesh.shape["data"] == 1


def test_running_out_of_memory_gives_advice(run_file, monkeypatch, capsys):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes")

    monkeypatch.setattr(Trainer, "compile", exhausted)
    status, _, errors = run(capsys, "train", run_file, "train.micro_batch_size=8")
    assert status == 2 and "out of memory" in errors and "remat=full" in errors.partition("Try")[2]


def test_only_the_outer_axes_cross_between_nodes(monkeypatch):
    monkeypatch.setattr("llm.sharding.Mesh", lambda grid, *_: grid)
    kind = {"platform": "gpu", "device_kind": "H100"}
    devices = [types.SimpleNamespace(id=n, slice_index=n % 4, **kind) for n in range(32)]
    grid = build_mesh(MeshConfig(data=2, fsdp=4, context=2, tensor=2), devices)
    nodes = np.vectorize(lambda device: device.slice_index)(grid)
    assert [bool(np.ptp(nodes, axis).any()) for axis in range(5)] == [
        True,
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "text",
    [
        "{{0,4},{2,6},{1,5},{3,7}}",
        "[4,2]<=[2,2,2]T(2,1,0)",
        "mesh['data'=2,'fsdp'=4] {'data'}",
        "mesh['axis_0'=4,'axis_1'=2], device_ids=([2,4]T(1,0)) {'axis_1'}",
    ],
)
def test_xlas_spellings_of_groups(text):
    assert sorted(_groups(text).tolist()) == [[0, 4], [1, 5], [2, 6], [3, 7]]


def test_long_rows_on_a_cpu_are_rematerialised(run_file, monkeypatch):
    """Without it, this step takes 22 GB, though the estimate for an accelerator is 14."""
    monkeypatch.setattr(hardware, "memory_bytes", lambda: 24 * 10**9)
    shape = "model={width: 576, layers: 30, kv_heads: 3, vocab_size: 49152}"
    config = llm.load_config(
        run_file, [shape, "train={batch_size: 1, seq_len: 16384}", "dtype=bfloat16"]
    )
    assert execution.plan(config, config.model).strategy.remat == "matmuls"
