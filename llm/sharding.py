"""The device mesh, and the rules that place each dimension on it.

One legend names the dimensions in every einsum, annotation and rule:

    B rows of a batch     T query positions    S key positions    V vocabulary
    D model width         F feed-forward width
    E experts             R any other count: routes, classes, rows of a table
    N query heads         K key-value heads    G = N / K          H head size
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import pydantic
from jax.sharding import AxisType, Mesh, PartitionSpec

from llm.config import Config, Count
from llm.errors import UserError

_WHOLE: dict[str, tuple[str, ...]] = dict.fromkeys("BTSVDFNKGHER", ())
_ACTIVATION_RULES = _WHOLE | {"B": ("data", "fsdp")}
_WEIGHT_RULES = _WHOLE | {"D": ("fsdp",)}


class MeshConfig(Config):
    data: Count = 1
    fsdp: Count = 1
    tensor: Count = 1
    expert: Count = 1
    context: Count = 1

    @pydantic.field_validator("tensor", "expert", "context")
    @classmethod
    def _unsharded(cls, size: int) -> int:
        if size != 1:
            raise ValueError("this release shards over data and fsdp only; set it to 1")
        return size

    @property
    def size(self) -> int:
        return math.prod(dict(self).values())


def build_mesh(config: MeshConfig, devices: Sequence[Any]) -> Mesh:
    if config.size != len(devices):  # `make_mesh` would drop surplus devices without a word
        raise UserError(
            f"mesh: data {config.data} x fsdp {config.fsdp} needs {config.size} devices, but there "
            f"are {len(devices)}; change the mesh, or leave it out to have one chosen"
        )
    sizes = {"data": config.data, "fsdp": config.fsdp}
    types = (AxisType.Explicit,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def activation_spec(dimensions: str) -> PartitionSpec:
    return _resolve(dimensions, _ACTIVATION_RULES)


def weight_spec(dimensions: str) -> PartitionSpec:
    """Where a weight lies while the model runs."""
    return _resolve(dimensions, _WEIGHT_RULES)


def state_spec(dimensions: str, shape: Sequence[int]) -> PartitionSpec:
    """Where a master weight and its optimizer state lie between steps.

    They are split over the data axis too, so that no two devices repeat an update: along the first
    dimension that allows it, since leading parts are gathered without copies.
    """
    sizes = jax.sharding.get_abstract_mesh().shape
    rules = dict(_WEIGHT_RULES)
    for dimension, size in zip(dimensions, shape, strict=True):
        axes = (*rules[dimension], "data")
        if size % math.prod(sizes.get(axis, 1) for axis in axes) == 0:
            rules[dimension] = axes
            break
    return _resolve(dimensions, rules)


def spec_of(array: jax.Array) -> PartitionSpec:
    return jax.typeof(array).sharding.spec


def if_sharded(spec: PartitionSpec) -> PartitionSpec | None:
    """`spec` as an `out_sharding` argument, which JAX refuses outside a mesh."""
    return spec if _open_axes() else None


def place(array: jax.Array, spec: PartitionSpec) -> jax.Array:
    return jax.reshard(array, spec) if _open_axes() else array


def gathered(array: jax.Array) -> jax.Array:
    return place(array, PartitionSpec())


def on_each_shard[F: Callable[..., Any]](function: F, inputs: Sequence[str], outputs: str) -> F:
    """Run `function` on each device's own part of its arguments.

    Each string gives the leading dimensions of all the arrays in one argument, or in the result.
    """
    if not _open_axes():
        return function
    specs = tuple(activation_spec(dimensions) for dimensions in inputs)
    mapped = jax.shard_map(
        function,
        in_specs=specs,
        out_specs=activation_spec(outputs),
        axis_names=set(jax.sharding.get_abstract_mesh().explicit_axes),
        check_vma=False,
    )
    return lambda *arguments: mapped(*map(jax.reshard, arguments, specs))  # type: ignore[return-value]


def _open_axes() -> tuple[str, ...]:
    """The axes of the current mesh that split anything, and that no `shard_map` has taken."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(axis for axis in mesh.explicit_axes if mesh.shape[axis] > 1)


def _resolve(dimensions: str, rules: dict[str, tuple[str, ...]]) -> PartitionSpec:
    """A letter outside the legend raises, where Flax's rules would silently replicate it."""
    return PartitionSpec(
        *(tuple(axis for axis in rules[d] if axis in _open_axes()) or None for d in dimensions)
    )
