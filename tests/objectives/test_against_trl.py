"""Losses and gradients, from the rows as users write them, against tools/peers/trl_reference.py."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from llm.checkpoint.hf import mapping
from llm.checkpoint.hf.families import FAMILIES
from llm.checkpoint.tensors import Tensor
from llm.data.batches import validation_batches
from llm.data.trees import Form, Prompt
from llm.inference.generation import Generation
from llm.model.config import ModelConfig
from llm.model.weights import flatten
from llm.rl.rollouts import Experience, Rollouts
from llm.training.config import RunConfig
from llm.training.feeding import to_devices
from llm.training.job import prepare
from llm.training.reference import Reference
from tests.support import assert_trees_close, reference_folder

STORED = Path(__file__).parent / "references"
ROWS = json.loads((STORED / "rows.json").read_text())
OLD, NOW, HEAD = 1.05, 1.2, np.linspace(-0.5, 0.4, 16, dtype=np.float32)[None]
POLICY = {"rewards": "exact", "temperature": 0.7, "group_size": 4, "max_new_tokens": 7, "epochs": 2}
OBJECTIVES = {
    "sft": {},
    "dpo": {"beta": 0.3},
    "reward_model": {},
    "grpo": POLICY | {"kl_coefficient": 0.3},
    "ppo": POLICY | {"gamma": 0.9},
}
MESHES = [{}, {"data": 2, "fsdp": 2, "tensor": 2}, {"data": 2, "context": 2}]


def job_for(stage, mesh, folder):
    model = reference_folder("llama", folder)
    shutil.copytree(STORED, model, dirs_exist_ok=True)
    rows = ROWS["sft"] if stage == "sft" else [each | {"answer": 1} for each in ROWS["pairs"]]
    (folder / "rows.json").write_text(json.dumps(rows))
    run = {
        "run_dir": str(folder / "run"),
        "init_from": str(model),
        "data": {"train": str(folder / "rows.json")},
        "objective": {"type": stage, **OBJECTIVES[stage]},
        "train": {"batch_size": 8, "seq_len": 48 if stage == "sft" else 24, "micro_batch_size": 1},
        "dtype": "float32",
        "mesh": mesh,
    }
    return prepare(RunConfig.parse(run))


def rollouts_of(objective):
    prompts = [Prompt(each["prompt"], [], {}) for each in ROWS["rollouts"][::4]]
    replies = [Generation("", each["reply"], True, []) for each in ROWS["rollouts"]]
    scores = {"exact": np.array(ROWS["rewards"])}
    return Rollouts(objective, [each for each in prompts for _ in range(4)], replies, scores)


@pytest.mark.parametrize(
    ("stage", "mesh", "shared"),
    [(stage, mesh, True) for stage in OBJECTIVES for mesh in MESHES]
    + [(stage, {}, False) for stage in ("dpo", "reward_model", "ppo")],
    ids=str,
)
def test_loss_and_gradients(stage, mesh, shared, tmp_path, use_devices, monkeypatch):
    use_devices(int(np.prod([1, *mesh.values()])))
    if not shared:
        monkeypatch.setattr(ModelConfig, "can_share_prompts", False)
        jax.clear_caches()
    job = job_for(stage, mesh, tmp_path)
    trainer = job.plan.trainer
    with jax.set_mesh(job.plan.mesh):
        state = job.initial_state()
        reference = Reference(job, state)

        def scaled(factor):
            params = jax.tree.map(lambda x: x * factor, state.params)
            if stage == "ppo":
                params["value_head"]["table"] += factor * HEAD
            return params | ({"score": params["score"] + HEAD} if "score" in params else {})

        def measure(factor):
            running = trainer.running(state._replace(params=scaled(factor)))
            return lambda batch: reference.measure(running, batch)

        if stage in ("grpo", "ppo"):
            devices = job.plan.strategy.mesh.row_shards
            experience = Experience(rollouts_of(trainer.objective), Form(24, shared), 8, devices)
            batch = experience.for_training(measure(OLD), measure(1))
        else:
            (batch,) = validation_batches(job.mixture[0][0], 8, None)
        if stage == "dpo":
            batch.extras["reference"] = measure(1)(batch)
        sums, gradients = jax.device_get(jax.jit(trainer.gradients)(scaled(NOW), to_devices(batch)))
    if not shared:
        jax.clear_caches()
    ours = {name: x / sums.weight for name, x in flatten(gradients).items()}
    tensors = {name: Tensor(x.shape, x.dtype, x.__getitem__) for name, x in ours.items()}
    theirs = mapping.exported(list(mapping.links(FAMILIES["llama"], job.model)), tensors)
    found = {name: tensor.read(()) for name, tensor in theirs.items()}
    found |= {"value_head": ours["value_head.table"]} if stage == "ppo" else {}
    with np.load(STORED / f"{stage}.npz") as expected:
        assert_trees_close(found | {"loss": sums.total / sums.weight}, dict(expected), 1e-4)
    if stage in ("grpo", "ppo"):
        assert 0.1 < sums.metrics["clip_fraction"] / sums.weight < 0.9
