"""`llm.load`."""

import itertools
import math
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from llm import hardware
from llm.checkpoint.sources import open_source
from llm.checkpoint.tensors import Source, module_of
from llm.cluster import hosts
from llm.config import Config
from llm.errors import UserError
from llm.inference.arrangement import read_arranged
from llm.inference.model import Model
from llm.model.config import DType, Execution, ModelConfig
from llm.model.quantization import Kind, kind_of, quantized, quantized_layout
from llm.model.rescaling import Wish, rescaled
from llm.model.transformer import Transformer, layout_of
from llm.model.weights import Layout, Params, abstract, flatten, unflatten
from llm.ops.quantized import Quantized
from llm.sharding import MeshConfig, build_mesh


class _Options(Config):
    dtype: DType
    quantize: Kind | None
    quantize_cache: Kind | None


def load(
    source: str | os.PathLike[str],
    dtype: str = "auto",
    mesh: MeshConfig | Mapping[str, int] | None = None,
    *,
    rope: Wish | None = None,
    factor: float | None = None,
    original_length: int | None = None,
    quantize: str | None = None,
    quantize_cache: str | None = None,
) -> Model:
    """From a run folder, a checkpoint, a Hugging Face folder or a Hub name."""
    options = _Options.parse(
        {"dtype": dtype, "quantize": quantize, "quantize_cache": quantize_cache}
    )
    hardware.start()
    checkpoint = open_source(source)
    tokenizer, kind = checkpoint.tokenizer(), checkpoint.quantization or options.quantize
    if options.quantize not in (None, kind):
        raise UserError(f"{source} is already quantized to {kind}; take the model it was made from")
    if dtype == "auto":
        dtype = "bfloat16" if hardware.has_bfloat16() else "float32"
    config = rescaled(checkpoint.model, rope, factor, original_length)
    model = Transformer(config, Execution.parse({"dtype": dtype, "cache": options.quantize_cache}))
    layout = quantized_layout(layout_of(config), kind)
    shape = _default_mesh(config, layout, dtype) if mesh is None else MeshConfig.parse(mesh, "mesh")
    grid = build_mesh(shape, hardware.devices()) if shape else None
    if hardware.on_cpu() and dtype == "float32" and not (grid or kind):
        return Model(model, read_arranged(checkpoint, layout), tokenizer)
    with jax.set_mesh(grid):
        return Model(model, read_params(checkpoint, layout, dtype, grid), tokenizer, grid)


def read_params(checkpoint: Source, layout: Layout, dtype: str, mesh: Mesh | None) -> Params:
    """Those of `layout`. What must be quantized is read a layer at a time, to save memory."""
    if checkpoint.quantization or not kind_of(layout):
        return checkpoint.params(abstract(layout, dtype, mesh))
    plain, found = {name: layout_of(checkpoint.model)[name] for name in layout}, dict[str, Any]()
    weights, wanted = flatten(plain), flatten(layout, lambda x: isinstance(x, Quantized))
    for _, names in itertools.groupby(weights, module_of):
        layer = checkpoint.params(
            abstract({name: weights[name] for name in names}, "float32", mesh)
        )
        for name, x in layer.items():
            like = wanted[name]
            found[name] = (
                quantized(x, like) if isinstance(like, Quantized) else x.astype(like.dtype(dtype))
            )
        jax.block_until_ready([found[name] for name in layer])
    return unflatten(found, plain)


def _default_mesh(config: ModelConfig, layout: Layout, dtype: str) -> MeshConfig | None:
    """One device if that leaves room for a cache. Otherwise all, gathering as little as can be."""
    count, weights = len(hardware.devices()), jax.tree.leaves(layout)
    size = sum(math.prod(w.shape) * jnp.dtype(w.dtype(dtype)).itemsize for w in weights)
    if count == 1 or (hosts.count() == 1 and size < 0.7 * hardware.memory_bytes()):
        return None
    experts = config.experts.count if config.experts else 1
    packed = any(weight.kind == "words" for weight in weights)  # only `expert` splits such experts
    tensor = math.gcd(
        count // math.gcd(count, experts if packed else 1), config.heads, config.ffn_width
    )
    expert = math.gcd(count // tensor, experts)
    return MeshConfig(tensor=tensor, expert=expert, fsdp=count // tensor // expert)
