"""Each parameter is declared once. Its initial value, sharding and optimizer follow from that."""

import dataclasses
import functools
import zlib
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from llm import hardware
from llm.sharding import STATE_RULES, WEIGHT_RULES, Rules, place, spec

type Params = dict[str, Any]
type Layout = dict[str, Any]
"""A tree shaped like `Params`, with a `Weight` for each array."""

INIT_STD = 0.02


@dataclasses.dataclass(frozen=True)
class Weight:
    kind: Literal["matrix", "table", "vector", "words", "scales"]
    """The last two are the parts of a quantized one."""
    dimensions: str
    shape: tuple[int, ...]
    inputs: str = ""
    """The dimensions that a matrix contracts."""
    std: float = INIT_STD
    fill: float = 0.0
    """The initial value of a vector."""
    waves: bool = False
    """Start a table as sinusoids and not as noise."""

    def declare(self, module: nn.Module, name: str) -> Array:
        """The module's parameter. `init` also records this description, under "layout"."""
        if not module.is_initializing():
            return module.get_variable("params", name)
        module.put_variable("layout", name, self)
        return module.param(name, self.sample)

    def spec(self, rules: Rules) -> jax.P:
        return spec(self.dimensions, self.shape, rules)

    def dtype(self, compute: str) -> str:
        """What it is kept in for inference."""
        return {"vector": "float32", "words": "int32", "scales": "bfloat16"}.get(self.kind, compute)

    def sample(self, key: Array) -> Array:
        if self.kind == "vector":
            return jnp.full(self.shape, self.fill, jnp.float32)
        if self.waves:
            length, width = self.shape  # from a turn in four tokens to a quarter turn in all
            angles = jnp.outer(
                jnp.arange(length), jnp.geomspace(1, 1 / length, -(-width // 2)) * jnp.pi / 2
            )
            return 2 * self.std * jnp.hstack([jnp.sin(angles), jnp.cos(angles)])[:, :width]
        return self.std * jax.random.normal(key, self.shape)


def initialise(layout: Layout, seed: int) -> Params:
    """Float32 parameters, made already sharded, with the same values on any mesh."""

    def make(path: tuple[Any, ...], weight: Weight) -> Array:
        return _sample(weight, seed, zlib.crc32(_name(path).encode()) >> 1)

    return jax.tree.map_with_path(make, layout)


def abstract(layout: Layout, dtype: str, mesh: jax.sharding.Mesh | None) -> Params:
    """The parameters as they are kept for inference. Without a mesh, on the first device."""

    def like(weight: Weight) -> jax.ShapeDtypeStruct:
        if mesh:
            sharding: Any = jax.NamedSharding(mesh, weight.spec(WEIGHT_RULES))
        else:
            sharding = jax.sharding.make_single_device_sharding(hardware.devices()[0])
        return jax.ShapeDtypeStruct(weight.shape, weight.dtype(dtype), sharding=sharding)

    return jax.tree.map(like, layout)


@functools.partial(jax.jit, static_argnums=0)  # compiled once for each shape, not for each layer
def _sample(weight: Weight, seed: int, stream: int) -> Array:
    value = weight.sample(jax.random.fold_in(jax.random.key(seed), stream))
    return place(value, weight.spec(STATE_RULES))


def flatten(tree: Any, is_leaf: Any = None) -> dict[str, Any]:
    """The leaves by their dotted paths, which are their names on disk."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def unflatten(leaves: dict[str, Any], like: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: leaves[_name(path)], like)


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
