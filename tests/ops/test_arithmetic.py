import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from llm.ops.cross_entropy import Readout, cross_entropy
from llm.ops.matmul import matmul
from llm.ops.rope import Rope, rotate
from tests.support import assert_trees_close


@pytest.mark.parametrize("chunk", [1, 4, 100])
def test_chunked_cross_entropy_equals_optax(chunk):
    random = np.random.default_rng(0)
    arrays = np.float32(random.normal(size=(2, 7, 8))), np.float32(random.normal(size=(11, 8)))
    targets, weights = random.integers(0, 11, (2, 7)), np.float32(random.integers(0, 3, (2, 7)))

    def ours(hidden, table):
        losses = cross_entropy(hidden, Readout(table), targets, weights, z_loss=0.01, chunk=chunk)
        return 3 * losses.total, losses.nats

    def plain(hidden, table):
        logits = hidden @ table.T
        nats = (weights * optax.softmax_cross_entropy_with_integer_labels(logits, targets)).sum()
        return 3 * (nats + 0.01 * (weights * jax.nn.logsumexp(logits, -1) ** 2).sum()), nats

    assert_trees_close(*(jax.value_and_grad(f, (0, 1), True)(*arrays) for f in (ours, plain)))


def test_the_logits_of_all_tokens_never_exist():
    def loss(hidden, table):
        targets, weights = jnp.zeros((2, 64), int), jnp.ones((2, 64))
        return cross_entropy(hidden, Readout(table), targets, weights, z_loss=0.0, chunk=16).total

    program = str(jax.make_jaxpr(jax.grad(loss, (0, 1)))(jnp.ones((2, 64, 4)), jnp.ones((999, 4))))
    assert "[16,999]" in program
    assert not any(shape in program for shape in ("128,999]", "64,999]", ",16,999]"))


def test_a_weights_gradient_is_not_rounded_to_bfloat16():
    x = jnp.ones((1, 257, 1), jnp.bfloat16)
    gradient = jax.grad(lambda w: matmul("BTD,DF->BTF", x, w).sum())(jnp.ones((1, 1)))
    assert gradient.item() == 257


def test_positions_do_not_pass_through_bfloat16():
    x = jnp.zeros((1, 2, 1, 8), jnp.bfloat16).at[..., 0].set(1)
    turned = rotate(x, Rope().spectrum(8).rotation(jnp.array([[257, 8191]]), jnp.array([8192])))
    np.testing.assert_allclose(np.float32(turned[0, :, 0, 0]), [0.819, -0.646], atol=3e-3)
