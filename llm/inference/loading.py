"""`llm.load`."""

import math
import os
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from llm import hardware
from llm.checkpoint.sources import open_source
from llm.cluster import hosts
from llm.inference.model import Model
from llm.model.config import Execution
from llm.model.cost import parameter_count
from llm.model.rescaling import Wish, rescaled
from llm.model.transformer import Transformer, layout_of
from llm.model.weights import Weight
from llm.sharding import WEIGHT_RULES, MeshConfig, build_mesh


def load(
    source: str | os.PathLike[str],
    dtype: str = "auto",
    mesh: MeshConfig | Mapping[str, int] | None = None,
    *,
    rope: Wish | None = None,
    factor: float | None = None,
    original_length: int | None = None,
) -> Model:
    """From a run folder, a checkpoint, a Hugging Face folder or a Hub name."""
    hardware.start()
    checkpoint = open_source(source)
    tokenizer = checkpoint.tokenizer()
    if dtype == "auto":  # a CPU multiplies one row by bfloat16 weights slowly
        dtype = "bfloat16" if hardware.has_bfloat16() and not hardware.on_cpu() else "float32"
    config = rescaled(checkpoint.model, rope, factor, original_length)
    model = Transformer(config, Execution.parse({"dtype": dtype}))
    shape = _default_mesh(model) if mesh is None else MeshConfig.parse(mesh, "mesh")
    grid = build_mesh(shape, hardware.devices()) if shape else None

    def like(weight: Weight) -> jax.ShapeDtypeStruct:
        sharding = jax.sharding.make_single_device_sharding(hardware.devices()[0])
        if grid:
            sharding = jax.NamedSharding(grid, weight.spec(WEIGHT_RULES))
        return jax.ShapeDtypeStruct(weight.shape, weight.dtype(dtype), sharding=sharding)

    with jax.set_mesh(grid):
        params = checkpoint.params(jax.tree.map(like, layout_of(model.config)))
    return Model(model, params, tokenizer, grid)


def _default_mesh(model: Transformer) -> MeshConfig | None:
    """One device if that leaves room for a cache. Otherwise all, gathering as little as can be."""
    config, count = model.config, len(hardware.devices())
    size = parameter_count(config) * jnp.dtype(model.execution.dtype).itemsize
    if count == 1 or (hosts.count() == 1 and size < 0.7 * hardware.memory_bytes()):
        return None
    tensor = math.gcd(count, config.heads, config.ffn_width)
    expert = math.gcd(count // tensor, config.experts.count if config.experts else 1)
    return MeshConfig(tensor=tensor, expert=expert, fsdp=count // tensor // expert)
