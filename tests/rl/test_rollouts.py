import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.data.trees import Form, Prompt
from llm.errors import UserError
from llm.generate.sampling import Sampling
from llm.generate.scheduler import Provision
from llm.inference.generation import Generation
from llm.inference.model import Model
from llm.objectives.policy import Grpo, Ppo
from llm.objectives.rewards import Exact, Number, Pattern, Python
from llm.ops.cross_entropy import Readout, log_probabilities
from llm.rl import advantages
from llm.rl.judge import Judge
from llm.rl.rollouts import Experience, Rollouts, roll_out
from llm.sharding import MeshConfig, build_mesh
from tests.support import number_tokenizer, tiny_model


def test_rollouts_and_training_have_one_distribution():
    logits = jnp.array([[[2.0, 1.0, 0.0]]])
    sampled = Sampling(temperature=0.5).sampler.log_probabilities(logits)[0, 0]
    readout = Readout(jnp.eye(3), temperature=0.5)
    trained, entropy = log_probabilities(logits, readout, jnp.int32([[0]]), jnp.bool([[True]]))
    assert [sampled[0].item(), trained.item()] == pytest.approx([-0.142932] * 2, abs=1e-6)
    assert entropy.item() == pytest.approx(-(np.exp(sampled) * sampled).sum().item(), abs=1e-6)


def test_the_loss_sees_the_distribution_that_was_sampled():
    """Also with a soft cap, a temperature, and ids that the tokenizer lacks."""
    transformer, params = tiny_model(logit_cap=3.0)
    model = Model(transformer, params, number_tokenizer(30))
    objective = Grpo(rewards=(Exact(),), temperature=0.6, max_new_tokens=5, group_size=3)
    objective = objective.knowing(model.tokenizer, model.config)
    prompts = [Prompt([5, 6, 7], [], {})] * 3 + [Prompt([9], [], {})] * 3
    rollouts = roll_out(
        objective, model, Judge(objective.rewards, None), prompts, 0, Provision(6, 64)
    )
    experience = Experience(rollouts, Form(12, shared=True), 6, 1)
    found = objective.measure(transformer, params, experience.batch)["log_probability"]
    for prompt, reply, own in zip(
        prompts, rollouts.replies, experience.gather(np.array(found)), strict=True
    ):
        logits = model.logits([prompt.ids + reply.token_ids])[0, len(prompt.ids) - 1 : -1, :30]
        scores = Sampling(temperature=0.6).sampler.log_probabilities(logits)
        np.testing.assert_allclose(
            own, scores[np.arange(len(own)), np.array(reply.token_ids)], atol=1e-5
        )
    batch = experience.batch._replace(extras={"advantage": found, "reference": found})
    gradients = jax.grad(lambda params: objective(transformer, params, batch).total)(params)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_group_reads_its_prompt_once(devices):
    mesh = build_mesh(MeshConfig(data=2), jax.devices()[:2]) if devices > 1 else None
    transformer, params = tiny_model()
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P())) if mesh else params
    model = Model(transformer, params, number_tokenizer(), mesh)
    prompts = [[5, 6, 7, 8]] * 4 + [[9, 10, 11]] * 4
    together = model.generate(prompts, max_new_tokens=4, seed=list(range(8)))
    assert together.usage.prefill_tokens == 3 + 2
    alone = [model.generate([p], max_new_tokens=4, seed=[n])[0] for n, p in enumerate(prompts)]
    assert together == alone


def test_advantages_are_relative_to_the_group():
    first, second = advantages.group_relative(np.array([[0.0, 1.0], [10.0, 11.0]]))
    assert first.tolist() == second.tolist() == pytest.approx([-0.707, 0.707], abs=1e-3)
    assert not advantages.group_relative(np.full((1, 8), 0.35)).any()


def rollouts_of(objective, prompts, replies, rewards):
    replies = [Generation("", ids, True, []) for ids in replies]
    return Rollouts(objective, prompts, replies, {"exact": np.array(rewards, float)})


def test_gae_does_not_read_padding():
    objective = Ppo(rewards=(Exact(),), gae_lambda=0.9)
    rollouts = rollouts_of(objective, [Prompt([5], [], {})], [[6, 7, 8]], [1])
    found = {"log_probability": np.zeros((1, 4)), "value": np.array([[0.0, 0, 0, 50]])}
    batch = Experience(rollouts, Form(4, True), 1, 1).for_training(lambda _: found, lambda _: found)
    assert batch.weights.tolist() == [[1, 1, 1, 0]]
    assert batch.extras["return"][0].tolist() == pytest.approx([0.81, 0.9, 1.0, 0])


@given(
    st.lists(
        st.tuples(st.integers(1, 6), st.lists(st.integers(1, 6), min_size=3, max_size=3)),
        min_size=2,
        max_size=2,
    ),
    st.booleans(),
    st.sampled_from([1, 2, 3]),
)
def test_every_reply_is_found_again_in_the_batch(groups, shared, devices):
    prompts = [each for size, _ in groups for each in [Prompt([1] * size, [], {})] * 3]
    sizes = [size for _, some in groups for size in some]
    replies = [list(range(10 * n, 10 * n + size)) for n, size in enumerate(sizes, 1)]
    rollouts = rollouts_of(Grpo(group_size=3), prompts, replies, [0] * 6)
    experience = Experience(rollouts, Form(12, shared), 6, devices)
    batch = experience.batch
    assert [each.tolist() for each in experience.gather(batch.targets)] == replies
    assert (experience.spread(replies) == batch.targets).all()
    for prompt, places in zip(prompts, experience.gather(batch.tokens.positions), strict=True):
        assert (places - np.arange(len(places)) == len(prompt.ids) - 1).all()
    used = batch.weights.any(1).reshape(devices, -1)  # evenly, and each device's first rows
    assert np.ptp(used.sum(1)) <= 1 and (np.sort(~used) == ~used).all()


def test_checkers():
    row = {"Answer": "4 + 8 = 12\n#### 1,200", "word": " yes"}
    assert [Number()(text, row) for text in ("so $1200.00.", "1200 or 12", "")] == [1, 0, 0]
    assert [Exact(field="word")(text, row) for text in ("yes\n", "Yes", "yes no")] == [1, 0, 0]
    tagged = Pattern(pattern="<a>(.*?)</a>", field="word")
    assert [tagged(text, row) for text in ("<a>\nyes</a>", "<a>yes</a><a>no</a>", "yes")] == [
        1,
        0,
        0,
    ]
    assert Pattern(pattern="^y")("yes", {}) == 1


def test_a_function_of_the_users(tmp_path):
    (tmp_path / "my rewards.py").write_text("def judge(reply, row):\n    return row[reply]\n")
    judge = Judge([Python(function=f"{tmp_path}/my rewards.py:judge")], None)
    prompt = Prompt([1], [], {"a": 0.5, "b": True, "c": None, "d": math.nan})
    assert judge([prompt] * 2, ["a", "b"])["python"].tolist() == [0.5, 1]
    for reply, cause in {
        "c": "gave None",
        "d": "gave nan",
        "e": r"KeyError.*rewards\.py:2",
    }.items():
        with pytest.raises(UserError, match=cause):
            judge([prompt], [reply])
    with pytest.raises(UserError, match="cannot import"):
        Judge([Python(function=f"{tmp_path}/my rewards.py:absent")], None)
