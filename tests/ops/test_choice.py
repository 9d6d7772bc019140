"""Which back end takes a call, with the blockwise one standing in for a kernel."""

import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from llm import hardware
from llm.errors import UserError
from llm.ops import attention, grouped, trust
from llm.ops.attention import blockwise, hopper, reference
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.grouped import hopper as grouped_hopper
from llm.ops.positions import TableBias

ONES = np.ones((1, 80), np.int32)
MASK, SCORING = Mask(ONES, ONES), Scoring(0.1)


@pytest.fixture
def on(monkeypatch):
    def pretend(kind):
        platform = "tpu" if "TPU" in kind else "gpu"
        device = types.SimpleNamespace(platform=platform, device_kind=kind)
        monkeypatch.setattr(hardware, "devices", lambda: [device])
        monkeypatch.setattr(hardware, "has_bfloat16", lambda: "V100" not in kind)
        monkeypatch.setattr(hardware, "on_cpu", lambda: True)

    monkeypatch.setattr(trust, "_verdicts", {})
    return pretend


@pytest.mark.parametrize(
    ("kind", "head_size", "scoring", "split", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 128, SCORING, True, "hopper"),
        ("NVIDIA GH200 480GB", 64, SCORING, False, "hopper"),
        ("NVIDIA H100 PCIe", 96, SCORING, False, "cudnn"),
        ("NVIDIA H200", 64, Scoring(1, bias=TableBias(np.ones((3, 2)))), False, "blockwise"),
        ("NVIDIA A100-SXM4-80GB", 128, SCORING, False, "cudnn"),
        ("NVIDIA B200", 128, SCORING, False, "cudnn"),
        ("NVIDIA B200", 128, SCORING, True, "blockwise"),
        ("Tesla V100", 128, SCORING, False, "blockwise"),
        ("TPU v5", 128, SCORING, True, "tpu"),
    ],
)
def test_the_automatic_choice(on, monkeypatch, kind, head_size, scoring, split, expected):
    on(kind)
    monkeypatch.setattr(trust, "objection", lambda *_: None)
    q = jnp.ones((1, 80, 2, head_size), jnp.bfloat16)
    assert attention._choose("auto", split, q, q, MASK, scoring).__name__.endswith(expected)


@pytest.mark.parametrize("factor", [1, 1.1, np.nan, "raises"])
def test_a_kernel_is_checked_once_and_dropped_if_wrong(on, monkeypatch, factor):
    def backward(*operands):
        dq, dk, dv, dscoring = blockwise.backward(*operands)
        return dq, dk * factor, dv, dscoring

    on("NVIDIA H100")
    monkeypatch.setattr(hopper, "forward", blockwise.forward)
    monkeypatch.setattr(hopper, "backward", backward)
    q = jnp.bfloat16(np.random.default_rng(0).normal(size=(1, 80, 2, 64)))
    scoring = Scoring(0.1, cap=5.0)  # which cuDNN does not take
    output = jax.jit(lambda q: attention.attention(q, q, q, MASK, scoring))(q)
    assert trust.error(output, reference.attend(q, q, q, MASK, scoring)) < trust.TOLERANCE
    monkeypatch.setattr(attention.trial, "compare", None)
    assert attention._choose("auto", False, q, q, MASK, scoring) is (
        hopper if factor == 1 else blockwise
    )
    if factor != 1:
        with pytest.raises(UserError, match="failed its check at start-up"):
            attention.attention(q, q, q, MASK, scoring, "hopper")


@pytest.mark.parametrize("right", [True, False])
def test_so_is_a_kernel_for_experts(on, monkeypatch, right):
    on("NVIDIA H100")
    monkeypatch.setattr(grouped_hopper, "product", grouped.tiles.product)
    monkeypatch.setattr(grouped_hopper, "outer", lambda *x: grouped.tiles.outer(*x) * right)
    assert grouped.choose(jnp.bfloat16, (8, 64, 192)) is (
        grouped_hopper if right else grouped.tiles
    )
    assert grouped.choose(jnp.float32, (8, 64, 192)) is grouped.tiles


def test_a_kernel_that_hangs_names_the_switch_that_avoids_it(on, monkeypatch):
    on("NVIDIA H100")
    monkeypatch.setattr(trust.hosts, "timeout", lambda: 0.01)
    monkeypatch.setattr(grouped, "compare", lambda *_: time.sleep(0.5))
    with pytest.raises(UserError, match="set ROPEWALK_KERNELS=off"):
        grouped.choose(jnp.bfloat16, (8, 64, 64))
    monkeypatch.setenv("ROPEWALK_KERNELS", "off")
    assert grouped.choose(jnp.bfloat16, (8, 64, 64)) is grouped.tiles
