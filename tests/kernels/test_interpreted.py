"""Every kernel against its reference, in values and gradients, in Pallas's interpreters."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as tpu_interpreter
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from llm.ops import grouped, trust
from llm.ops.attention import attend_with, hopper, reference, ring, tpu
from llm.ops.attention.branches import InTwoPasses
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.attention.trial import Variant, compare
from llm.ops.grouped import hopper as grouped_hopper
from llm.ops.grouped import megablox

ON_GPU = (hopper, grouped_hopper)


@contextlib.contextmanager
def interpreting(backend, capfd):
    """Memory starts as NaN, and any race fails the test."""
    if backend in ON_GPU:
        mode = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    else:
        mode = pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True))
    with mode:
        yield
        jax.effects_barrier()
    races = gpu_callbacks.get_races() if backend in ON_GPU else tpu_interpreter.races
    assert not races.races_found and "RACE" not in capfd.readouterr().out  # of earlier kernels


VARIANTS = [
    Variant(),
    Variant(128, windowed=True, capped=True),
    Variant(causal=False, windowed=True),
    Variant(128, short=True),
    Variant(short=True, windowed=True, capped=True),
]
BIASED = [Variant(128, causal=False, biased=True), Variant(short=True, capped=True, biased=True)]


@pytest.mark.parametrize(
    ("backend", "variant"),
    [(hopper, v) for v in VARIANTS + BIASED] + [(tpu, v) for v in VARIANTS],
    ids=lambda x: getattr(x, "__name__", str(x)).split(".")[-1],
)
def test_attention(backend, variant, capfd):
    keys = 1100 if backend is tpu or variant.short else 570 if variant == Variant() else 310
    with interpreting(backend, capfd):
        results = compare(functools.partial(attend_with, backend), variant, keys)
    assert trust.error(*results) < trust.TOLERANCE


@pytest.mark.parametrize("backend", [hopper, tpu])
@pytest.mark.parametrize("queries", [1, 512])
def test_other_documents_and_the_empty_part_of_a_cache_are_not_read(backend, queries, capfd):
    random = np.random.default_rng(0)
    q, k, v = (jnp.bfloat16(random.normal(size=(1, n, 1, 64))) for n in (queries, 1536, 1536))
    segments = np.repeat(np.int32([[1, 2, 0]]), 512, axis=1)
    mask = Mask(np.full((1, queries), 2, np.int32), segments, np.int32([1024 - queries]))
    poisoned = (jnp.where(segments[..., None, None] == 2, x, jnp.nan) for x in (k, v))
    with interpreting(backend, capfd):
        output, _ = backend.forward(q, *poisoned, mask, Scoring(0.125))
    assert trust.error(output, reference.attend(q, k, v, mask, Scoring(0.125))) < trust.TOLERANCE


@pytest.mark.parametrize("backend", [hopper, tpu])
def test_the_kernels_feed_a_ring(backend, capfd):
    """Of one device, whose two stretches meet as those of different devices do."""
    segments = np.int32([[1] * 40 + [2] * 200 + [0] * 16])
    mask, random = Mask(segments, segments), np.random.default_rng(0)
    doutput, *inputs = jnp.bfloat16(random.normal(size=(4, 1, 256, 1, 64)))

    def results(attend):
        output, pull = jax.vjp(lambda *qkv: attend(*qkv, mask, Scoring(0.125)), *inputs)
        return output, pull(doutput)

    mesh = jax.make_mesh((1,), (ring.AXIS,), devices=jax.devices()[:1])
    in_ring = functools.partial(results, functools.partial(ring.attend, backend))
    with interpreting(backend, capfd):
        mapped = jax.shard_map(in_ring, mesh=mesh, in_specs=(), out_specs=jax.P(), check_vma=False)
        actual = jax.jit(mapped)()
    assert trust.error(actual, results(reference.attend)) < trust.TOLERANCE


@pytest.mark.parametrize(
    ("backend", "inner", "width"),
    [(grouped_hopper, 256, 128), (grouped_hopper, 64, 320), (megablox, 256, 384)],
)
def test_grouped_products(backend, inner, width, capfd):
    with interpreting(backend, capfd):
        results = grouped.compare(backend, inner, width)
    assert trust.error(*results) < trust.TOLERANCE


@pytest.mark.parametrize("backend", [hopper, tpu])
def test_replies_that_share_a_prompt(backend, capfd):
    random = np.random.default_rng(0)
    q, k, v, dy = (jnp.bfloat16(random.normal(size=(1, 256, 1, 64))) for _ in range(4))
    segments = np.repeat(np.int32([[1024, 1025, 1026, 2048, 2049, 0]]), [70, 60, 50, 30, 40, 6], 1)
    mask = Mask(segments, segments, branching=True)

    def results(each):
        output, pull = jax.vjp(lambda *x: attend_with(each, *x, mask, Scoring(0.125)), q, k, v)
        return output, *pull(dy)

    with interpreting(backend, capfd):
        found = jax.block_until_ready(results(InTwoPasses(backend)))
    assert trust.error(found, results(reference)) < trust.TOLERANCE
