import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.ops.dispatch import mix
from llm.ops.experts import Choice
from llm.ops.grouped import grouped_matmul, tiles
from llm.sharding import MeshConfig, build_mesh, gathered
from tests.support import assert_trees_close

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RANDOM.normal(size=shape))


@given(st.lists(st.integers(0, 100), min_size=6, max_size=6))
def test_grouped_products_and_their_gradients(cuts):
    sizes, x, weights, dy = (
        np.diff([0, *sorted(cuts)]),
        normal(100, 5),
        normal(6, 3, 5),
        normal(100, 3),
    )
    member = np.float32(
        np.searchsorted(sizes.cumsum(), np.arange(100), "right")[:, None] == np.arange(6)
    )
    y, pull = jax.vjp(lambda x, w: grouped_matmul(tiles, True, x, w, jnp.int32(sizes)), x, weights)
    expected = (
        np.einsum("re,rd,efd->rf", member, x, weights),
        np.einsum("re,rf,efd->rd", member, dy, weights),
        np.einsum("re,rf,rd->efd", member, dy, x),
    )
    assert_trees_close((y, *pull(dy)), expected)


@pytest.mark.parametrize(
    "mesh", [{}, {"expert": 8}, {"expert": 2, "fsdp": 2, "tensor": 2}], ids=str
)
@pytest.mark.parametrize("alignment", [1, 16])
def test_no_token_is_dropped_when_all_choose_the_same_experts(mesh, alignment, monkeypatch):
    monkeypatch.setattr(tiles, "ALIGNMENT", alignment)
    experts, dy = np.broadcast_to(np.int32([15, 14]), (8, 20, 2)), normal(8, 20, 4)
    inputs = normal(8, 20, 4), normal(8, 20, 2), {"up": normal(16, 6, 4), "down": normal(16, 6, 4)}

    def dispatched(x, gates, weights):
        return (
            gathered(mix(x, Choice(experts, gates), weights, lambda up: jnp.tanh(up))) * dy
        ).sum()

    def plain(x, gates, weights):
        hidden = jnp.tanh(jnp.einsum("btd,btrfd->btrf", x, weights["up"][experts]))
        return jnp.einsum("btrf,btrfd,btr,btd->", hidden, weights["down"][experts], gates, dy)

    expected, config = jax.value_and_grad(plain, (0, 1, 2))(*inputs), MeshConfig(**mesh)
    with jax.set_mesh(build_mesh(config, jax.devices()[: config.size])):
        actual = jax.jit(jax.value_and_grad(dispatched, (0, 1, 2)))(*inputs)
    assert_trees_close(actual, expected)


def test_experts_that_nobody_chose_are_not_read():
    weights, sizes = normal(4, 3, 5), jnp.int32([0, 2, 0, 1])
    x, poisoned = normal(3, 5), np.where(sizes[:, None, None] == 0, np.nan, weights)
    expected = np.einsum("rd,rfd->rf", x, weights[[1, 1, 3]])
    assert_trees_close(grouped_matmul(tiles, True, x, poisoned, sizes), expected)


@pytest.mark.parametrize("rows", [1, 4, 13, 40])  # one by one; in the least tiles; in larger ones
def test_a_batch_of_any_size_reaches_its_experts(rows):
    x, gates, up, down = normal(rows, 1, 4), normal(rows, 1, 2), normal(4, 6, 4), normal(4, 6, 4)
    experts = RANDOM.integers(4, size=gates.shape, dtype=np.int32)
    hidden = np.tanh(np.einsum("btd,btrfd->btrf", x, up[experts]))
    expected = np.einsum("btrf,btrfd,btr->btd", hidden, down[experts], gates)
    weights = {"up": jnp.asarray(up), "down": jnp.asarray(down)}
    assert_trees_close(mix(x, Choice(experts, gates), weights, lambda up: jnp.tanh(up)), expected)
