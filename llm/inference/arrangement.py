"""How weights lie in memory for float32 products on a CPU.

XLA reads a matrix whose inputs come last where it lies, and repacks any other for every product.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from llm import hardware
from llm.checkpoint.tensors import Source
from llm.model.layers import TRANSPOSED
from llm.model.weights import Layout, Params, Weight, flatten, unflatten


def read_arranged(checkpoint: Source, layout: Layout) -> Params:
    tensors, found = checkpoint.tensors(), {}
    for name, weight in flatten(layout).items():
        x, dtype = tensors[name].read(()), jnp.float32
        if "E" in weight.dimensions and x.dtype == jnp.bfloat16:
            dtype = jnp.bfloat16  # an expert is widened as it is picked out, which loses nothing
        if inputs := _leading_inputs(weight):
            name, x = _renamed(name), np.moveaxis(x, range(inputs), range(-inputs, 0))
        found[name] = jax.device_put(np.array(x, dtype, order="C"), hardware.devices()[0])
    return unflatten_dict(found, sep=".")


def as_declared(weights: Params, layout: Layout) -> Params:
    """Undoes `read_arranged`, if they came from it. Only narrow experts are copied."""
    found = flatten(weights)
    if not any(name.endswith(TRANSPOSED) for name in found):
        return weights
    for name, weight in flatten(layout).items():
        if inputs := _leading_inputs(weight):
            found[name] = np.moveaxis(
                np.asarray(found[_renamed(name)]), range(-inputs, 0), range(inputs)
            )
        found[name] = found[name].astype(np.float32, copy=False)
    return unflatten(found, layout)


def _leading_inputs(weight: Weight) -> int:
    stacked = "E" in weight.dimensions
    return len(weight.inputs) if weight.dimensions.startswith(weight.inputs) and not stacked else 0


def _renamed(name: str) -> str:
    return name.removesuffix("kernel") + TRANSPOSED
