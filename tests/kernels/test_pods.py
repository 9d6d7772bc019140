"""The shipped pod-scale runs, compiled for H100s. These need the `compile` extra, and no GPU."""

from pathlib import Path

import pytest

import llm

CONFIGS = Path(__file__).parents[2] / "configs"
WEIGHT_AXES = ("fsdp", "expert", "context")


def expected_collectives(mesh):
    """For arrays of some size. Scalars and each token's statistics are also summed."""
    used = {axis for axis, size in mesh.items() if size > 1}
    expected = {("all-reduce", ("tensor",)), ("collective-permute", ("context",))}
    expected.add(("all-to-all", ("expert",)))
    for axes in [("data",), WEIGHT_AXES, ("fsdp", "context")]:
        expected |= {("all-gather", axes), ("reduce-scatter", axes)}
    found = {(kind, tuple(a for a in axes if a in used)) for kind, axes in expected}
    return {(kind, axes) for kind, axes in found if axes}


@pytest.mark.parametrize(
    ("name", "devices", "overrides"),
    [
        ("llama3-8b", 64, []),
        (
            "llama3-8b",
            64,
            ["mesh={data: 2, fsdp: 4, tensor: 2, context: 4}", "train.seq_len=65536"],
        ),
        ("llama3-8b", 64, ["attention=blockwise"]),
        ("llama3-70b", 256, []),
        ("mixtral-8x7b", 128, []),
    ],
)
def test_it_fits_as_planned_and_communicates_only_as_it_should(name, devices, overrides):
    figures = llm.plan(CONFIGS / f"{name}.yaml", "h100", devices, overrides, compile=True)
    best, compiled = figures["best"], figures["compiled"]
    assert best["fits"] and compiled["fits"]
    assert bool(compiled["kernels"]) != ("attention=blockwise" in overrides)
    assert best["memory_bytes"] == pytest.approx(compiled["memory_bytes"], rel=0.15)
    large = [
        c for c in compiled["collectives"] if c["kind"] != "all-reduce" or c["largest"] > 65536
    ]
    assert {(c["kind"], c["axes"]) for c in large} == expected_collectives(best["mesh"])
