"""A checkpoint's adapters, added into the weights that they adapt."""

import functools
from collections.abc import Mapping

import jax
import numpy as np

from llm.checkpoint.tensors import Tensor
from llm.model.lora import Adapter
from llm.model.weights import Layout, flatten
from llm.ops.quantized import Quantized


def merged(
    adapter: Adapter, layout: Layout, frozen: Mapping[str, Tensor], trained: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """In float32, since rounding would swallow much of a small update. `layout` is `frozen`'s."""
    weights = flatten(layout, is_leaf=lambda x: isinstance(x, Quantized))

    @functools.lru_cache(maxsize=1)  # a sharded weight is read in several parts
    def whole(name: str) -> np.ndarray:
        if isinstance(like := weights[name], Quantized):
            words, scales = (frozen[f"{name}.{part}"].read(()) for part in ("words", "scales"))
            with jax.set_mesh(None):
                values = np.asarray(_unpacked(like, words, scales))
        else:
            values = frozen[name].read(()).astype(np.float32)
        if (stem := name.removesuffix("kernel")) + "lora_a" not in trained:
            return values
        a, b = (np.float32(trained[stem + part].read(())) for part in ("lora_a", "lora_b"))
        return values + np.tensordot(a, adapter.scale * b, 1)

    def tensor(name: str) -> Tensor:
        return Tensor(weights[name].shape, np.dtype("float32"), lambda index: whole(name)[index])

    heads = {name: each for name, each in trained.items() if ".lora_" not in name}
    return {name: tensor(name) for name in weights} | heads


@jax.jit(static_argnums=0)
def _unpacked(like: Quantized, words: jax.Array, scales: jax.Array) -> jax.Array:
    def unpack(words: jax.Array, scales: jax.Array) -> jax.Array:
        return Quantized(words, scales, like.inputs, like.outputs, like.inputs_first).array(
            "float32"
        )

    return (jax.vmap(unpack) if words.ndim == 4 else unpack)(words, scales)
