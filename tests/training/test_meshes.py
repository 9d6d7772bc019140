"""Every way of splitting a step gives what one device gives."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest

from llm.objectives.supervised import LanguageModel
from llm.ops.attention.ring import stretches
from llm.sharding import AXES, STATE_RULES, MeshConfig, build_mesh, gathered, place
from llm.tokens import Batch, Tokens
from llm.training.feeding import to_devices
from llm.training.optimizer import AdamW
from llm.training.step import Trainer
from tests.support import assert_trees_close, tiny_model

EXPERTS = {"count": 8, "active": 2, "width": 16}
MODELS = {
    "dense": {"heads": 8, "vocab_size": 56},
    "moe": {"heads": 8, "vocab_size": 56, "experts": EXPERTS},
    "alibi": {"position": "alibi", "window": 5, "biases": ["output", "ffn"], "norm": "layer"},
    "dynamic": {
        "position": {"scaling": {"type": "dynamic", "factor": 2, "original_length": 4}},
        "dropout": 0.2,
        "biases": ["qkv"],
        "qk_norm": True,
        "tie_embeddings": False,
        "logit_cap": 3,
    },
    "indivisible": {
        "width": 30,
        "heads": 3,
        "kv_heads": 1,
        "vocab_size": 51,
        "experts": {"count": 3, "width": 7, "shared_width": 8},
    },
    "bert": {
        "type": "encoder",
        "head": "transformed_tokens",
        "position": "learned",
        "max_length": 32,
    },
    # With sharper attention, the last bit of the weights moves one device's gradients by 2e-5.
    "t5": {
        "type": "encoder_decoder",
        "position": {"type": "buckets", "count": 8},
        "attention_scale": 0.1,
    },
}
MESHES = [
    MeshConfig(**dict(zip(AXES, sizes, strict=True)))
    for sizes in itertools.product([1, 2, 4, 8], repeat=5)
    if math.prod(sizes) == 8
]


def packed(random, length):
    """Eight rows of up to three documents. Most end in padding."""
    ends = np.sort(random.integers(1, length + 8, (8, 3)))
    segments = ((np.arange(length)[:, None, None] >= ends).sum(-1).T + 1) % 4
    starts = np.take_along_axis(np.pad(ends, [(0, 0), (1, 0)]), segments - 1, 1)
    positions = (np.arange(length) - starts) * (segments > 0)
    arrays = random.integers(0, 50, (8, length)), segments, positions
    return Tokens(*map(np.int32, arrays), random.integers(2**32, size=(8, length), dtype=np.uint32))


def batch_for(name):
    random = np.random.default_rng(0)
    tokens, picks = packed(random, 32), None
    weights = np.float32(tokens.segments != 0)
    if name == "bert":
        picks = random.integers(0, 32, (8, 5), np.int32)
        weights = np.take_along_axis(weights, picks, 1)
    source = packed(random, 24) if name == "t5" else None
    return Batch(tokens, random.integers(0, 50, weights.shape, np.int32), weights, source, picks)


@functools.cache
def gradients(name, mesh, layers=1, **execution):
    model, params = tiny_model(execution, layers=layers, **MODELS[name])
    trainer = Trainer(model, LanguageModel(z_loss=0.01), AdamW(), 1)

    def sharded_gradients(params, batch):
        params = jax.tree.map(lambda x, w: place(x, w.spec(STATE_RULES)), params, trainer.layout)
        return jax.tree.map(gathered, trainer.gradients(params, batch))

    devices = jax.devices() if mesh.size > 1 else jax.local_devices()[:1]
    params = jax.device_get(params)
    with jax.set_mesh(build_mesh(mesh, devices)):
        return jax.device_get(jax.jit(sharded_gradients)(params, to_devices(batch_for(name))))


@pytest.mark.parametrize("mesh", MESHES, ids=str)
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_every_mesh_of_8_devices(name, mesh):
    assert_trees_close(gradients(name, mesh), gradients(name, MeshConfig()))


@pytest.mark.parametrize("name", list(MODELS)[1:])
def test_other_architectures_scanned(name):
    mesh = MeshConfig(expert=2, context=2, tensor=2)
    actual = gradients(name, mesh, layers=2, scan=True, remat="full")
    assert_trees_close(actual, gradients(name, MeshConfig(), layers=2))


@pytest.mark.parametrize("devices", [2, 3, 8])
def test_the_ring_gives_each_device_the_same_causal_work(devices):
    held = stretches(devices)
    assert sorted(held.ravel()) == list(range(2 * devices))
    for visitor in range(1, devices):
        seen = held[:, :, None] > np.roll(held, visitor, axis=0)[:, None]
        assert (seen.sum((1, 2)) == 2).all()
