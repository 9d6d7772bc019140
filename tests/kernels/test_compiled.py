"""GPU kernels through ptxas for an H100, and TPU kernels as far as they lower without libtpu."""

import itertools
import math
import re
from pathlib import Path

import jax
import pytest

import llm
from llm.generate import decode
from llm.generate.sampling import Sampling
from llm.model.config import Execution
from llm.model.quantization import quantized_layout
from llm.model.transformer import Program, Transformer, layout_of
from llm.ops import grouped
from llm.ops.attention import attention
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.positions import SlopeBias
from llm.planning.work import Strategy
from llm.sharding import AXES, WEIGHT_RULES, MeshConfig, build_mesh
from llm.training import rehearsal

CONFIGS = Path(__file__).parents[2] / "configs"
TPU = jax.sharding.AbstractDevice("TPU v5", 1, "tpu")


def blank(*shape, dtype="bfloat16", where=()):
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P(*where))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def with_gradients(function):
    @jax.jit
    def run(first, *others):
        output, pull = jax.vjp(lambda first: function(*first, *others), first)
        return output, pull(output)

    return run


def attention_call(size, queries, features, in_ring=False):
    q, k = blank(8, queries, 8, size), blank(8, 4000, 2, size)
    segments = (blank(8, n, dtype="int32") for n in (queries, 4000))
    offsets = blank(8, dtype="int32") if queries == 1 else None
    mask = Mask(*segments, offsets, "c" in features, 999 if "w" in features else None, in_ring)
    bias = SlopeBias(blank(1, 8, dtype="float32")) if "b" in features else None
    scoring = Scoring(0.1, 30.0 if "s" in features else None, bias)
    if queries == 1:
        return jax.jit(attention).trace(q, k, k, mask, scoring)
    return with_gradients(attention).trace((q, k, k), mask, scoring)


def grouped_call(inner, width):
    def multiply(x, weights, sizes):
        return grouped.grouped_matmul(
            grouped.choose(x.dtype, weights.shape), True, x, weights, sizes
        )

    operands = blank(4096, width), blank(8, inner, width, dtype="float32")
    return with_gradients(multiply).trace(operands, blank(8, dtype="int32"))


@pytest.fixture
def assert_no_spills(monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    jax.config.update("jax_enable_compilation_cache", False)

    def check(trace, kernels):
        with jax.set_mesh(build_mesh(MeshConfig(), rehearsal.h100s(1))):
            trace().lower().compile()
        report = "".join(capfd.readouterr())
        spills = re.findall(r"(\d+) bytes spill stores", report)
        assert len(spills) >= kernels and set(spills) == {"0"}
        assert "Performance Loss" not in report  # ptxas would have serialised the products

    return check


@pytest.mark.parametrize("features", ["", "c", "cws", "cb", "wb"])  # causal, window, cap, bias
@pytest.mark.parametrize(("size", "queries"), itertools.product([64, 128], [1, 4000]))
def test_hopper_attention(assert_no_spills, size, queries, features):
    assert_no_spills(lambda: attention_call(size, queries, features), 1 if queries == 1 else 3)


def test_hopper_attention_with_everything(assert_no_spills):
    assert_no_spills(lambda: attention_call(64, 4000, "cwsb"), 3)


@pytest.mark.parametrize(("inner", "width"), [(14336, 4096), (1408, 2048), (192, 576)])
def test_hopper_experts(assert_no_spills, inner, width):
    assert_no_spills(lambda: grouped_call(inner, width), 3)


def tpu_kernels(trace, **sizes):
    shape, types = tuple(sizes.get(a, 1) for a in AXES), (jax.sharding.AxisType.Explicit,) * 5
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh(shape, AXES, types, abstract_device=TPU)
    ):
        return trace().lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call")


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2, "context": 2, "tensor": 2}], ids=str)
@pytest.mark.parametrize(
    ("size", "queries", "features"),
    [(64, 1, "cws"), (128, 1, "c"), (64, 4000, ""), (128, 4000, "cws")],
)
def test_tpu_attention_lowers(size, queries, features, mesh):
    in_ring = bool(mesh) and queries > 1
    found = tpu_kernels(lambda: attention_call(size, queries, features, in_ring), **mesh)
    assert found == (1 if queries == 1 else 3)


def test_megablox_lowers():
    assert tpu_kernels(lambda: grouped_call(14336, 4096)) == 3


@pytest.mark.parametrize(
    "mesh", [MeshConfig(fsdp=8), MeshConfig(expert=2, context=2, tensor=2)], ids=str
)
def test_a_train_step_on_8_h100s_grows_linearly_to_128k_tokens(mesh):
    def memory(length):
        settings = ["model.layers=2", f"train={{batch_size: {mesh.row_shards}, seq_len: {length}}}"]
        config = llm.load_config(CONFIGS / "mixtral-8x7b.yaml", settings)
        result = rehearsal.rehearse(
            config, config.model, "bfloat16", Strategy(mesh, 1, "full", True)
        )
        assert result.kernels >= 6
        return result.memory

    short, long = memory(32768), memory(131072)
    assert long <= 4 * short and long < 80e9


def test_no_array_of_attention_grows_with_the_square():
    def shapes(length):
        qkv, segments = [blank(1, length, 1, 128)] * 3, blank(1, length, dtype="int32")
        call = with_gradients(attention).lower(qkv, Mask(segments, segments), Scoring(0.1))
        found = re.findall(r"tensor<((?:\d+x)+)i1>", call.as_text())
        return max(math.prod(map(int, shape.split("x")[:-1])) for shape in found)

    with jax.set_mesh(build_mesh(MeshConfig(), rehearsal.h100s(1))):
        assert shapes(131072) <= 2 * shapes(65536)  # of flags, which tell blocks or tokens apart


def test_speculation_with_quantized_weights_and_cache_compiles_for_h100s():
    config = llm.load_config(CONFIGS / "mixtral-8x7b.yaml", ["model.layers=1"]).model
    model = Transformer(config, Execution(dtype="bfloat16", cache="int8"))
    with jax.set_mesh(build_mesh(MeshConfig(expert=2, tensor=4), rehearsal.h100s(8))):
        params = jax.tree.map(
            lambda w: blank(*w.shape, dtype=w.dtype("bfloat16"), where=w.spec(WEIGHT_RULES)),
            quantized_layout(layout_of(config), "int4"),
        )
        program, (rules, state) = Program.of(model, params), decoding_state(model, 2, 1024)
        state = state._replace(draft_cache=state.cache)
        memory = (
            decode.decode.lower(3, program, program, rules, state, 9, 1).compile().memory_analysis()
        )
    assert (
        memory.temp_size_in_bytes < 3 * 2 * config.width * config.experts.width * 2
    )  # two experts


def decoding_state(model, rows, capacity):
    cache = jax.jit(model.empty_cache, static_argnums=(0, 1)).trace(rows, capacity).out_info
    history, counts = blank(rows, capacity, dtype="int32"), blank(rows, dtype="int32")
    scores, seeds = blank(rows, capacity, dtype="float32"), blank(rows, 2, dtype="int32")
    rules = decode.Rules(Sampling().sampler, *[blank(model.config.vocab_size, dtype="bool")] * 2)
    return rules, decode.State(
        decode.Rows(history, scores, counts, counts, counts, seeds), cache, None
    )


def test_a_decode_step_on_8_h100s_copies_no_cache_of_128k_tokens():
    config = llm.load_config(CONFIGS / "mixtral-8x7b.yaml", ["model.layers=2"]).model
    model, rows = Transformer(config, Execution(dtype="bfloat16")), 8
    with jax.set_mesh(build_mesh(MeshConfig(expert=2, tensor=4), rehearsal.h100s(8))):
        params = jax.tree.map(
            lambda w: blank(*w.shape, where=w.spec(WEIGHT_RULES)), layout_of(config)
        )
        program, (rules, state) = Program.of(model, params), decoding_state(model, rows, 131072)
        prefill = decode.prefill.lower(
            256, program, state.cache, state.rows.history, state.rows.ends, 1
        )
        assert "mosaic_gpu" in prefill.compile().as_text()
        loop = decode.decode.lower(0, program, None, rules, state, 9, 1).compile()
    assert "mosaic_gpu" in loop.as_text()
    one_layers_keys = rows * 131072 * config.kv_heads * config.head_size * 2 / 8
    assert loop.memory_analysis().temp_size_in_bytes < one_layers_keys
