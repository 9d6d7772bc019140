import jax
import numpy as np
import pytest

from llm.objectives.base import Sums
from llm.objectives.supervised import LanguageModel
from llm.sharding import STATE_RULES, MeshConfig, build_mesh, spec
from llm.tokens import Batch, Tokens
from llm.training.feeding import to_devices
from llm.training.optimizer import AdamW, Cosine, Linear, Muon, WarmupStableDecay
from llm.training.step import Trainer
from tests import reference
from tests.support import assert_trees_close, tiny_model

RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.integers(0, 50, 1 + n % 10).tolist() for n in range(16)]
TOKENS = Tokens.padded(ROWS, 10)
BATCH = Batch(TOKENS, RANDOM.integers(0, 50, (16, 10), np.int32), np.float32(TOKENS.segments))
OBJECTIVE, ADAMW = LanguageModel(z_loss=0.01), AdamW()


def on_mesh(data=1, fsdp=1):
    return jax.set_mesh(build_mesh(MeshConfig(data=data, fsdp=fsdp), jax.devices()[: data * fsdp]))


def set_up(micro=2, optimizer=ADAMW, objective=OBJECTIVE, execution=None):
    model, params = tiny_model(execution, qk_norm=True)
    trainer = Trainer(model, objective, optimizer, micro)
    specs = jax.tree.map(lambda w: w.spec(STATE_RULES), trainer.layout)
    return trainer, jax.device_put(params, specs)


def gradients(mesh=(), **settings):
    with on_mesh(*mesh):
        trainer, params = set_up(**settings)
        return jax.device_get(jax.jit(trainer.gradients)(params, to_devices(BATCH)))


def one_step(mesh=(), batch=BATCH, **settings):
    with on_mesh(*mesh):
        trainer, params = set_up(**settings)
        before, state, batch = jax.device_get(params), trainer.start(params), to_devices(batch)
        state, metrics = trainer.compile(state, batch)(state, batch, 1.0)
        return jax.tree.map(np.subtract, before, jax.device_get(state.params)), metrics


def test_loss_and_gradient_equal_the_numpy_reference():
    model, params = tiny_model(qk_norm=True)
    sums, actual = gradients(objective=LanguageModel())

    def loss(params):
        rows = zip(ROWS, BATCH.targets, strict=True)
        return sum(reference.nats(model.config, params, r, t[: len(r)]).sum() for r, t in rows)

    assert sums.metrics["loss"] == pytest.approx(loss(params), rel=1e-5)
    leaves, structure = jax.tree.flatten(jax.tree.map(np.float64, jax.device_get(params)))
    for index, gradient in enumerate(jax.tree.leaves(actual)):
        norm = np.linalg.norm(gradient)
        nudged = [
            [leaf + size * gradient / norm if n == index else leaf for n, leaf in enumerate(leaves)]
            for size in (1e-5, -1e-5)
        ]
        higher, lower = (loss(structure.unflatten(each)) for each in nudged)
        assert norm == pytest.approx((higher - lower) / 2e-5, rel=1e-4)


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ((1, 1), {"micro": 1}),
        ((8, 1), {"micro": 1}),
        ((1, 8), {"micro": 1}),
        ((2, 4), {"micro": 2}),
        ((4, 2), {"micro": 1, "execution": {"scan": True, "remat": "full"}}),
    ],
)
def test_any_mesh_and_accumulation_equal_one_batch_on_one_device(mesh, settings):
    assert_trees_close(gradients(mesh, **settings), gradients(micro=16))


def test_bfloat16_gradients_point_the_same_way():
    rounded, exact = gradients(execution={"dtype": "bfloat16"})[1], gradients()[1]
    for a, b in zip(jax.tree.leaves(rounded), jax.tree.leaves(exact), strict=True):
        assert a.dtype == np.float32
        assert np.vdot(a, b) > 0.99 * np.linalg.norm(a) * np.linalg.norm(b)


def test_accumulation_does_not_average_averages():
    class StatedLosses(LanguageModel):
        def __call__(self, model, params, batch):
            total = (batch.weights * batch.targets).sum() + 0 * params["embedding"].sum()
            return Sums(total, batch.weights.sum(), {"loss": total})

    tokens = Tokens.padded([[0], [0] * 9], 9)
    batch = Batch(tokens, np.int32([[4] * 9, [1] * 9]), np.float32(tokens.segments))
    assert one_step(batch=batch, micro=1, objective=StatedLosses())[1]["loss"] == pytest.approx(1.3)


def test_adamw_clips_then_decays_all_but_the_norms():
    optimizer = AdamW(clip_norm=0.01, eps=1e-3, weight_decay=0.5)
    (sums, summed), (_, params) = gradients(), tiny_model(qk_norm=True)
    norm = np.sqrt(sum((g**2).sum() for g in jax.tree.leaves(summed)))

    def first_update(gradient, param):
        clipped = gradient * 0.01 / norm
        return clipped / (abs(clipped) + 1e-3) + 0.5 * param * (param.ndim > 1)

    moved, metrics = one_step(optimizer=optimizer)
    assert_trees_close(moved, jax.tree.map(first_update, summed, params), 1e-4)
    assert metrics["grad_norm"] == pytest.approx(norm / sums.weight, rel=1e-5)
    assert metrics["loss"] + metrics["z_loss"] == pytest.approx(sums.total / sums.weight)


@pytest.mark.parametrize("mesh", [(1, 1), (2, 4)])
def test_muon_orthogonalises_each_matrix_and_no_table(mesh):
    moved, _ = one_step(mesh, optimizer=Muon(weight_decay=0))
    _, summed = gradients()
    for name, shape in {"key": (32, -1), "output": (-1, 32)}.items():
        gradient, update = (
            t["decoder"]["layer_1"]["attention"][name]["kernel"] for t in (summed, moved)
        )
        u, s, v = np.linalg.svd(np.float64(gradient.reshape(shape)), full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        assert_trees_close(update.reshape(shape), 0.2 * 32**0.5 * (u * s) @ v, 1e-3)
    assert np.median(abs(moved["embedding"])) == pytest.approx(1, abs=1e-3)  # Adam's first step


def test_small_updates_are_not_swallowed_in_bfloat16():
    class ConstantGradient(LanguageModel):
        def __call__(self, model, params, batch):
            total = params["decoder"]["final_norm"]["scale"].sum()
            return Sums(total, batch.weights.sum(), {"loss": total})

    with on_mesh():
        trainer, params = set_up(objective=ConstantGradient(), execution={"dtype": "bfloat16"})
        state, batch = trainer.start(jax.tree.map(jax.numpy.ones_like, params)), to_devices(BATCH)
        step = trainer.compile(state, batch)
        for _ in range(100):
            state, _ = step(state, batch, 1e-4)
    np.testing.assert_allclose(state.params["decoder"]["final_norm"]["scale"], 0.99, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (Linear, [0.5, 1, 0.775, 0.55, 0.1]),
        (Cosine, [0.5, 1, 0.868198, 0.55, 0.1]),
        (WarmupStableDecay, [0.5, 1, 1, 1, 0.1]),
    ],
)
def test_schedules(kind, expected):
    schedule = kind(warmup_steps=20)
    assert [schedule.factor(n, 100) for n in (10, 20, 40, 60, 100)] == pytest.approx(expected)
    assert kind().factor(1, 1) == 1


def test_wsd_decays_over_its_last_part():
    assert [WarmupStableDecay().factor(n, 100) for n in (80, 90)] == pytest.approx([1, 0.55])


def test_state_is_sharded_and_dimensions_are_strict():
    with on_mesh(2, 4):
        trainer, params = set_up()
        shards = [x.addressable_shards[0].data for x in jax.tree.leaves(trainer.start(params))]
        assert sum(shard.shape == (25, 8) for shard in shards) == 3
        with pytest.raises(KeyError):
            spec("BX", (8, 8))
