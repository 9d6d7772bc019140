"""Takes each token to its experts and back. None is dropped, however uneven the routing.

Over an `expert` axis, tokens cross in all-to-all exchanges of a fixed size, a little above an even
share. Uneven routing takes more rounds of the exchange, and no more memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from llm import hardware
from llm.ops import grouped, matvec
from llm.ops.experts import Choice
from llm.ops.matmul import PRODUCT
from llm.ops.quantized import Quantized
from llm.sharding import AXES, WEIGHT_RULES, Axes, added, axes_of, on_each_shard, shards, spec

ROUND_SHARE = 1.25
"""What one round carries to each device, relative to an even share."""

type Weights = dict[str, Float[Array, "E F D"]]
"""`down`, and the matrices whose products `activate` takes by name."""


def mix(
    x: Float[Array, "B T D"], choice: Choice, weights: Weights, activate: Callable[..., Array]
) -> Float[Array, "B T D"]:
    """The sum of the chosen experts' outputs, each times its gate."""
    shape = weights["down"].shape
    spread, split = bool(axes_of("E", shape[0])), spec("EFD", shape, WEIGHT_RULES)[2]
    letters = "efd"
    if isinstance(weights["down"], Quantized):  # only `expert` splits these
        letters, split = "e", None

    def experts(rows: Array, numbers: Array, weights: Weights) -> Array:
        if split:
            weights = {name: _whole(split, x.dtype, each) for name, each in weights.items()}
        return _experts(rows, numbers, weights, activate)

    def on_shard(x: Array, choice: Choice, weights: Weights) -> Array:
        rows, (numbers, gates) = jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2), (x, choice))
        if spread:
            mixed = _exchange(experts, rows, numbers, gates, weights)
        else:
            outputs = experts(jnp.repeat(rows, numbers.shape[1], 0), numbers.ravel(), weights)
            parts = outputs.reshape(*gates.shape, -1) * gates[..., None]
            mixed = functools.reduce(jnp.add, jnp.unstack(parts, axis=1))  # fuses, unlike a sum
        return mixed.astype(x.dtype).reshape(1, *x.shape)

    return added(on_each_shard(on_shard, ["BT", "BT", letters], "FBT")(x, choice, weights))


def _experts(
    rows: Float[Array, "R D"], numbers: Int[Array, "R"], weights: Weights, activate: Callable
) -> Float[Array, "R D"]:
    """Each row through its expert. A number past the last expert gives zeros."""
    count = len(weights["down"])
    if hardware.on_cpu() and len(rows) <= 2 * count:
        return _one_by_one(rows, numbers, weights, activate)
    packed = isinstance(weights["down"], Quantized)
    backend = grouped.tiles if packed else grouped.choose(rows.dtype, weights["down"].shape)
    sizes, sources, slots = _seats(numbers, count, backend.ALIGNMENT)
    multiply = functools.partial(grouped.grouped_matmul, backend, sizes=sizes)
    rows = _moved(rows, sources, slots)
    products = {
        name: checkpoint_name(multiply(True, rows, weight), PRODUCT)
        for name, weight in weights.items()
        if name != "down"
    }
    return _moved(multiply(False, activate(**products), weights["down"]), slots, sources)


def _one_by_one(rows: Array, numbers: Array, weights: Weights, activate: Callable) -> Array:
    """For so few rows that a tile of them would be mostly padding."""

    def through(pair: tuple[Array, Array]) -> Array:
        row, number = pair
        inner = {
            name: matvec.product(row, weight, False, number).astype(row.dtype)
            for name, weight in weights.items()
            if name != "down"
        }
        output = matvec.product(activate(**inner), weights["down"], True, number)
        return jnp.where(number < len(weights["down"]), output, 0).astype(row.dtype)

    order = jnp.argsort(numbers)  # an expert's next row finds it in the processor's cache
    pairs = rows[order], numbers[order]
    # Two at a time, since XLA does not split so small a product over threads.
    return jax.lax.scan(lambda _, x: (None, through(x)), None, pairs, unroll=2)[1][order.argsort()]


def _seats(numbers: Array, count: int, alignment: int) -> tuple[Array, Array, Array]:
    """Sorted by expert: the groups' sizes, the row in each slot, and the slot of each row.

    An index past the end stands for none.
    """
    rows, order = len(numbers), jnp.argsort(numbers)
    room = (rows + min(rows, count) * (alignment - 1)) // alignment * alignment
    sizes = jnp.bincount(numbers, length=count)
    spare = -sizes % alignment
    shifts = jnp.append(spare.cumsum() - spare, room)
    places = jnp.arange(rows) + shifts[numbers[order]]
    sources = jnp.full(room, rows).at[places].set(order, mode="drop", unique_indices=True)
    return sizes + spare, sources, jnp.zeros_like(order).at[order].set(places, unique_indices=True)


def _exchange(
    experts: Callable[..., Array], rows: Array, numbers: Array, gates: Array, weights: Weights
) -> Array:
    devices, each = shards(("expert",)), len(weights["down"])
    size = -(-int(numbers.size * ROUND_SHARE) // devices)
    counts = jnp.bincount(numbers.ravel() // each, length=devices)
    # Other axes gather weights inside a round, so they too must take as many.
    manual = jax.sharding.get_abstract_mesh().manual_axes
    together = tuple(axis for axis in AXES[1:] if axis in manual)
    rounds = jax.lax.pmax(-(-counts.max() // size), together)
    swap = functools.partial(
        jax.lax.all_to_all, axis_name="expert", split_axis=0, concat_axis=0, tiled=True
    )

    def one_round(turn: Array, routes: tuple, operands: tuple) -> Array:
        (numbers, order, counts), (rows, gates, weights) = routes, operands
        places = turn * size + jnp.arange(size)
        sent = (places < counts[:, None]).ravel()
        chosen = order.at[((counts.cumsum() - counts)[:, None] + places).ravel()].get(mode="clip")
        tokens, wanted = chosen // numbers.shape[1], numbers.ravel()[chosen] % each
        outputs = swap(experts(swap(rows[tokens]), swap(jnp.where(sent, wanted, each)), weights))
        return jnp.zeros(rows.shape).at[tokens].add(outputs * gates.ravel()[chosen, None])

    routes = numbers, jnp.argsort(numbers.ravel()), counts
    return _sum_of_rounds(one_round, rounds, routes, (rows, gates, weights))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_of_rounds(one_round: Callable, rounds: Array, routes: Any, operands: tuple) -> Array:
    """JAX cannot differentiate a loop of unknown length, so each round is repeated for it."""
    zeros = jnp.zeros(operands[0].shape)
    return jax.lax.fori_loop(0, rounds, lambda n, y: y + one_round(n, routes, operands), zeros)


def _rounds_backward(one_round: Callable, saved: tuple, dy: Array) -> tuple:
    rounds, routes, operands = saved

    def add(turn: Array, total: tuple) -> tuple:
        (more,) = jax.vjp(functools.partial(one_round, turn, routes), operands)[1](dy)
        # A quantized weight's integers have no gradient.
        return jax.tree.map(lambda a, b: a if b.dtype == jax.float0 else a + b, total, more)

    return None, None, jax.lax.fori_loop(0, rounds, add, jax.tree.map(jnp.zeros_like, operands))


_sum_of_rounds.defvjp(lambda f, *saved: (_sum_of_rounds(f, *saved), saved), _rounds_backward)


@jax.custom_vjp
def _moved(x: Array, sources: Array, targets: Array) -> Array:
    """No row is taken twice, so the gradient is a gather too, where JAX would scatter."""
    return x.at[sources].get(mode="fill", fill_value=0)


_moved.defvjp(
    lambda x, *indices: (_moved(x, *indices), indices),
    lambda indices, dy: (_moved(dy, *indices[::-1]), None, None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _whole(axes: Axes, dtype: Any, weight: Array) -> Array:
    """Gathered along D. The weight travels rounded, and its gradient does not."""
    return jax.lax.all_gather(weight.astype(dtype), axes, axis=2, tiled=True).astype(weight.dtype)


_whole.defvjp(
    lambda *arguments: (_whole(*arguments), None),
    lambda axes, _, __, dy: (jax.lax.psum_scatter(dy, axes, scatter_dimension=2, tiled=True),),
)
