"""Flash attention for Hopper GPUs: the forward pass, and the gradients of queries and of keys.

Each kernel keeps one block of rows, and walks over the run of the other side's blocks that `ranges`
gives it: (first, stop), and within that (first, stop) of the blocks that need no mask.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from llm.ops import mosaic
from llm.ops.attention.mask import HIDDEN, Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.mosaic import ROWS, Ref, spread, vector

BACKWARD_BLOCK = 64
_LOG2_E = math.log2(math.e)


def forward_block(scoring: Scoring) -> int:
    """How many of the other side a step takes: as many as the registers allow."""
    return 64 if scoring.bias else 128


class Places(NamedTuple):
    """Arrays outside a kernel, and references inside."""

    ranges: Any  # [B, blocks, 4]
    segments: Any  # [B, T], with -1 for padding, so that it matches no key
    indices: Any  # [B, T]
    key_segments: Any  # [B, S]
    slopes: Any  # [N, T], if there is a bias


class _Tile(NamedTuple):
    """The logits of some queries and keys, with the queries along `axis`."""

    mask: Mask
    scoring: Scoring
    places: Places
    axis: int
    row: Array
    head: Array
    query: Array
    key: Array

    @property
    def gain(self) -> float:
        """What turns `logits` into powers of two. A plain scale is left to it, to save a pass."""
        return _LOG2_E * (1 if self.scoring.cap or self.scoring.bias else self.scoring.scale)

    def logits(self, products: Array, needs_mask: Array) -> tuple[Array, Array | float]:
        """And their derivative by the products, apart from the scale."""
        logits, slope, cap = products, 1.0, self.scoring.cap
        if cap:
            bent = jnp.tanh(products * (self.scoring.scale / cap))
            logits, slope = cap * bent, 1 - bent * bent  # type: ignore[assignment]
        if self.scoring.bias:
            slopes = self._of_queries(self.places.slopes.at[self.head], products.shape)
            bias = slopes * jnp.abs(self._distances(products.shape).astype(jnp.float32))
            logits = (logits if cap else logits * self.scoring.scale) - bias
        return jax.lax.cond(needs_mask, self._masked, lambda x: x, logits), slope

    def _masked(self, logits: Array) -> Array:
        shape, across = logits.shape, 1 - self.axis
        keys = vector(self.places.key_segments.at[self.row, pl.ds(self.key, shape[across])], across)
        allowed = self._of_queries(self.places.segments.at[self.row], shape) == spread(
            keys, shape, across
        )
        if self.mask.causal or self.mask.window:
            distances = self._distances(shape)
            allowed &= self.mask.in_reach(distances, distances)
        return jnp.where(allowed, logits, HIDDEN)

    def _distances(self, shape: tuple[int, ...]) -> Array:
        keys = plgpu.layout_cast(
            jax.lax.broadcasted_iota(jnp.int32, shape, 1 - self.axis), plgpu.Layout.WGMMA
        )
        return self._of_queries(self.places.indices.at[self.row], shape) - self.key - keys

    def _of_queries(self, source: Ref, shape: tuple[int, ...]) -> Array:
        values = vector(source.at[pl.ds(self.query, shape[self.axis])], self.axis)
        return spread(values, shape, self.axis)


class _Block:
    """Where this block of threads works. The last blocks have most to do, so they start first."""

    def __init__(self, places: Places, workers: int, last_first: bool) -> None:
        self.row, self.head = jax.lax.axis_index("row"), jax.lax.axis_index("head")
        number = jax.lax.axis_index("block")
        number = places.ranges.shape[1] - 1 - number if last_first else number
        self.first, stop, *self._unmasked = (places.ranges[self.row, number, n] for n in range(4))
        self.steps, self.start = stop - self.first, (number * workers + mosaic.worker()) * ROWS

    def needs_mask(self, other: Array) -> Array:
        return (other < self._unmasked[0]) | (other >= self._unmasked[1])

    def own(self, array: Ref) -> Ref:
        """This worker's rows of [B, T, N, H]."""
        return array.at[self.row, pl.ds(self.start, ROWS), self.head]

    def own_values(self, array: Ref) -> Ref:
        """This worker's entries of [B, N, T]."""
        return array.at[self.row, self.head, pl.ds(self.start, ROWS)]


def _grid(x: Array, places: Places) -> dict[str, int]:
    return {"row": len(x), "block": places.ranges.shape[1], "head": x.shape[2]}


def _over_keys(
    block: _Block, group: int, k: Ref, v: Ref, size: int, step: Any, around: Any, workers: int
) -> None:
    spec = mosaic.tiles((size, k.shape[3]), lambda j: (block.first + j, 0))
    head = jax.lax.div(block.head, jnp.int32(group))
    walk = mosaic.pipeline(step, around, (block.steps,), [spec, spec], workers, stages=3)
    walk(k.at[block.row, :, head], v.at[block.row, :, head])


def forward(
    q: Array, k: Array, v: Array, places: Places, mask: Mask, scoring: Scoring, workers: int
) -> tuple[Array, Array]:
    """The output, and [B, N, T] logs of the softmax denominators."""
    (batch, length, heads, size), group = q.shape, q.shape[2] // k.shape[2]
    width = forward_block(scoring)

    def body(q: Ref, k: Ref, v: Ref, places: Places, *refs: Ref) -> None:
        output, log_mass, buffers, arrived, turn = refs
        block = _Block(places, workers, last_first=True)
        tile = _Tile(mask, scoring, places, 0, block.row, block.head, block.start, block.first)

        def take_turns() -> None:
            """Workers run half a step apart, so one's softmax hides under the other's products."""
            if workers > 1:
                plgpu.barrier_arrive(turn)
                plgpu.barrier_wait(turn)

        def step(index: tuple, keys: Ref, values: Ref, state: tuple) -> tuple:
            (total, peak, mass), j = state, block.first + index[0]
            products = mosaic.product(buffers.at[mosaic.worker()], keys, meanwhile=take_turns)
            logits, _ = tile._replace(key=j * width).logits(products, block.needs_mask(j))
            new_peak = jnp.maximum(peak, logits.max(axis=1) * tile.gain)
            odds = jnp.exp2(logits * tile.gain - spread(new_peak, logits.shape, 0))
            decay = jnp.exp2(peak - new_peak)
            total, mass = total * spread(decay, total.shape, 0), mass * decay + odds.sum(axis=1)
            take_turns()
            return mosaic.add_product(total, odds, values), new_peak, mass

        def around(loop: Any) -> None:
            buffer = buffers.at[mosaic.worker()]
            mosaic.fetch([block.own(q)], [buffer], arrived.at[mosaic.worker()])
            pl.when(mosaic.worker() == 1)(take_turns)
            peak = mosaic.full((ROWS,), HIDDEN / 2 * tile.gain)  # so hidden keys get odds of zero
            total, peak, mass = loop((mosaic.full((ROWS, size), 0), peak, mosaic.full((ROWS,), 0)))
            pl.when(mosaic.worker() == 0)(take_turns)
            mass = jnp.maximum(mass, 1e-20)
            block.own_values(log_mass)[...] = peak / _LOG2_E + jnp.log(mass)
            mosaic.store(total * spread(1 / mass, total.shape, 0), buffer, block.own(output))

        _over_keys(block, group, k, v, width, step, around, workers=workers)

    results = (
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        jax.ShapeDtypeStruct((batch, heads, length), "float32"),
    )
    scratch = [
        mosaic.buffers(workers, size, q.dtype),
        plgpu.Barrier(num_barriers=workers),
        plgpu.Barrier(num_arrivals=workers),
    ]
    return mosaic.launch(body, _grid(q, places), workers, results, scratch)(q, k, v, places)


class Saved(NamedTuple):
    """What both gradient kernels read."""

    q: Any
    k: Any
    v: Any
    doutput: Any
    log2_mass: Any  # [B, N, T]
    expected: Any  # [B, N, T]: the output times its gradient


def _weights(tile: _Tile, products: Array, needs_mask: Array, log2_mass: Array) -> tuple:
    logits, slope = tile.logits(products, needs_mask)
    return jnp.exp2(logits * tile.gain - spread(log2_mass, logits.shape, tile.axis)), slope


def _scratch(x: Array) -> list:
    pair = mosaic.buffers(2, x.shape[3], x.dtype)
    return [pair, pair, plgpu.Barrier(num_arrivals=2, num_barriers=2)]


def query_gradient(saved: Saved, places: Places, mask: Mask, scoring: Scoring) -> Array:
    size, group = saved.q.shape[3], saved.q.shape[2] // saved.k.shape[2]

    def body(saved: Saved, places: Places, dq: Ref, qs: Ref, doutputs: Ref, arrived: Ref) -> None:
        block = _Block(places, 2, last_first=True)
        tile = _Tile(mask, scoring, places, 0, block.row, block.head, block.start, block.first)

        def step(index: tuple, keys: Ref, values: Ref, state: tuple) -> tuple:
            (total, log2_mass, expected), j, me = state, block.first + index[0], mosaic.worker()
            here, products = tile._replace(key=j * BACKWARD_BLOCK), mosaic.product(qs.at[me], keys)
            weights, slope = _weights(here, products, block.needs_mask(j), log2_mass)
            dweights = mosaic.product(doutputs.at[me], values) - spread(expected, weights.shape, 0)
            return mosaic.add_product(total, weights * dweights * slope, keys), log2_mass, expected

        def around(loop: Any) -> None:
            me, rows = mosaic.worker(), [block.own(saved.q), block.own(saved.doutput)]
            mosaic.fetch(rows, [qs.at[me], doutputs.at[me]], arrived.at[me])
            columns = (vector(block.own_values(x), 0) for x in (saved.log2_mass, saved.expected))
            total, *_ = loop((mosaic.full((ROWS, size), 0), *columns))
            mosaic.store(total * scoring.scale, qs.at[me], block.own(dq))

        _over_keys(block, group, saved.k, saved.v, BACKWARD_BLOCK, step, around, workers=2)

    result = jax.ShapeDtypeStruct(saved.q.shape, saved.q.dtype)
    return mosaic.launch(body, _grid(saved.q, places), 2, result, _scratch(saved.q))(saved, places)


def key_gradients(
    saved: Saved, places: Places, mask: Mask, scoring: Scoring
) -> tuple[Array, Array]:
    """Keys are the rows here, and a block walks over all the query heads that share them."""
    size, group = saved.k.shape[3], saved.q.shape[2] // saved.k.shape[2]

    def body(
        saved: Saved, places: Places, dk: Ref, dv: Ref, ks: Ref, vs: Ref, arrived: Ref
    ) -> None:
        block = _Block(places, 2, last_first=False)

        def step(
            index: tuple, queries: Ref, doutput: Ref, log2_mass: Ref, expected: Ref, totals: tuple
        ) -> tuple:
            head, i, me = block.head * group + index[0], block.first + index[1], mosaic.worker()
            tile = _Tile(mask, scoring, places, 1, block.row, head, i * BACKWARD_BLOCK, block.start)
            products = mosaic.product(ks.at[me], queries)
            weights, slope = _weights(tile, products, block.needs_mask(i), vector(log2_mass, 1))
            rounded, weights = weights.astype(doutput.dtype), weights * slope
            dvalues = mosaic.add_product(totals[1], rounded, doutput)
            dweights = mosaic.product(vs.at[me], doutput)
            dweights -= spread(vector(expected, 1), weights.shape, 1)
            plgpu.commit_smem()  # plain reads must be fenced before the next copy overwrites them
            return mosaic.add_product(totals[0], weights * dweights, queries), dvalues

        def around(loop: Any) -> None:
            me, zeros = mosaic.worker(), mosaic.full((ROWS, size), 0)
            mosaic.fetch(
                [block.own(saved.k), block.own(saved.v)], [ks.at[me], vs.at[me]], arrived.at[me]
            )
            dkeys, dvalues = loop((zeros, zeros))
            mosaic.store(dkeys * scoring.scale, ks.at[me], block.own(dk))
            mosaic.store(dvalues, vs.at[me], block.own(dv))

        rows = mosaic.tiles(
            (BACKWARD_BLOCK, None, size), lambda g, i: (block.first + i, block.head * group + g, 0)
        )
        values = plgpu.BlockSpec(
            (None, BACKWARD_BLOCK), lambda g, i: (block.head * group + g, block.first + i)
        )
        walk = mosaic.pipeline(
            step,
            around,
            (group, block.steps),
            [rows, rows, values, values],
            2,
            stages=4,
            fetcher_registers=24,
        )
        walk(*(x.at[block.row] for x in (saved.q, *saved[3:])))

    result = jax.ShapeDtypeStruct(saved.k.shape, saved.k.dtype)
    grid = _grid(saved.k, places)
    return mosaic.launch(body, grid, 2, (result, result), _scratch(saved.k))(saved, places)
