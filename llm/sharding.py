"""The device mesh, and the rules that place each dimension on it.

One legend names the dimensions in every einsum, annotation and rule:

    B rows of a batch     T query positions    S key positions    V vocabulary
    D model width         F feed-forward width
    E experts             R any other count: routes, classes, rows of a table
    N query heads         K key-value heads    G = N / K          H head size
    A independent jobs, dealt out over all devices

A dimension is split over those of its axes that divide it, and each axis splits one dimension.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from llm.config import Config, Count
from llm.errors import UserError

type Axes = tuple[str, ...]
type Rules = Mapping[str, Axes]

AXES = ("data", "fsdp", "expert", "context", "tensor")
"""From the one that communicates least to the one that needs the fastest links."""

ACTIVATION_RULES: Rules = {
    **dict.fromkeys("DGHR", ()),
    **dict.fromkeys("TS", ("context",)),
    **dict.fromkeys("NKFV", ("tensor",)),
    "B": ("data", "fsdp", "expert"),
    "E": ("expert",),
    "A": AXES,
}
WEIGHT_RULES: Rules = {**ACTIVATION_RULES, "D": ("fsdp", "expert", "context")}
"""Where a weight lies while the model runs. It is gathered along D for each use."""
STATE_RULES: Rules = {letter: (*axes, "data") for letter, axes in WEIGHT_RULES.items()}
"""Master weights and optimizer state are split over `data` too, so that no update is repeated."""


class MeshConfig(Config):
    data: Count = 1
    fsdp: Count = 1
    tensor: Count = 1
    expert: Count = 1
    context: Count = 1

    @property
    def size(self) -> int:
        return math.prod(dict(self).values())

    @property
    def row_shards(self) -> int:
        """Into how many parts a batch's rows are split."""
        return math.prod(getattr(self, axis) for axis in ACTIVATION_RULES["B"])

    def __str__(self) -> str:
        return " x ".join(f"{axis} {size}" for axis, size in self if size > 1) or "data 1"

    def require(self, devices: int) -> None:
        if self.size != devices:
            raise UserError(
                f"mesh: {self} needs {self.size} devices, but there are {devices}; "
                "change the mesh, or leave it out to have one chosen"
            )

    def across(self, islands: int) -> dict[str, int]:
        """How many ways each axis crosses the slow links between nodes or TPU slices."""
        factors = {}
        for axis in AXES:
            factors[axis] = math.gcd(getattr(self, axis), islands)
            islands //= factors[axis]
        return factors


def build_mesh(config: MeshConfig, devices: Sequence[Any]) -> Mesh:
    config.require(len(devices))
    outer = config.across(islands := len({getattr(d, "slice_index", 0) for d in devices}))
    inner = [getattr(config, axis) // outer[axis] for axis in AXES]
    if islands == 1:
        grid = mesh_utils.create_device_mesh(inner, devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_hybrid_device_mesh(
            inner, list(outer.values()), devices, allow_split_physical_axes=True
        )
    return Mesh(grid, AXES, (AxisType.Explicit,) * len(AXES))


def resolve(
    dimensions: str, shape: Sequence[int], rules: Rules, sizes: Mapping[str, int]
) -> list[Axes]:
    """The axes of each dimension. An unknown letter raises, where Flax would replicate it."""
    free, result = {axis: size for axis, size in sizes.items() if size > 1}, []
    for letter, length in zip(dimensions, shape, strict=False):
        axes = []
        for axis in rules[letter]:
            # Ring attention gives each device two stretches of a row.
            if axis in free and length % (free[axis] * (2 if letter == "T" else 1)) == 0:
                length //= free.pop(axis)
                axes.append(axis)
        result.append(tuple(axes))
    return result


def spec(dimensions: str, shape: Sequence[int], rules: Rules = ACTIVATION_RULES) -> PartitionSpec:
    """On the current mesh, for an array whose leading dimensions are these."""
    return PartitionSpec(
        *(axes or None for axes in resolve(dimensions, shape, rules, _open_axes()))
    )


def axes_of(letter: str, length: int) -> Axes:
    """What splits this dimension of an activation."""
    return resolve(letter, [length], ACTIVATION_RULES, _open_axes())[0]


def shards(axes: Axes) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape.get(axis, 1) for axis in axes)


def spec_of(array: jax.Array) -> PartitionSpec:
    return jax.typeof(array).sharding.spec


def bytes_on_a_device(tree: Any) -> int:
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return sum(x.addressable_shards[0].data.nbytes for x in arrays)


def if_sharded(where: PartitionSpec) -> PartitionSpec | None:
    """`where` as an `out_sharding` argument, which JAX refuses outside a mesh."""
    return where if _open_axes() else None


def place(array: jax.Array, where: PartitionSpec | str) -> jax.Array:
    """Move an array to a spec, or to where an activation with these dimensions lies."""
    if not _open_axes():
        return array
    return jax.reshard(array, spec(where, array.shape) if isinstance(where, str) else where)


def gathered(array: jax.Array) -> jax.Array:
    return place(array, PartitionSpec())


def in_turn(function: Callable[[Any], Any], tree: Any) -> Any:
    """Waits for each leaf: over 32 queued collectives can deadlock the CPU devices of jax 0.11."""
    return jax.tree.map(lambda x: jax.block_until_ready(function(x)), tree)


def anyhow[F: Callable[..., Any]](function: F, where: PartitionSpec | str, shape: Any = None) -> F:
    """Leaves the partitioning of `function` to XLA, and places its result of this shape."""
    if not _open_axes():
        return function
    where = spec(where, shape) if isinstance(where, str) else where
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=where)


def replicated[T](tree: T) -> T:
    """Host arrays that all processes hold, whole on every device. XLA would split them at will."""
    if (mesh := jax.sharding.get_mesh()).empty:
        return jax.device_put(tree, jax.local_devices()[0])  # or its next call would compile again
    where = jax.NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(where, x, x.shape), tree)


def on_each_shard[F: Callable[..., Any]](function: F, inputs: Sequence[Any], outputs: Any) -> F:
    """Run `function` on each device's own part of its arguments.

    A string gives the leading dimensions of all the arrays below its place in the arguments or the
    result; lower case stands for the rules of weights. A letter of the result is split as it is in
    the arguments.
    """
    if not _open_axes():
        return function

    def mapped(*arguments: Any) -> Any:
        splits: dict[str, Any] = {}

        def spec_for(letters: str, x: Any) -> PartitionSpec:
            rules = WEIGHT_RULES if letters.islower() else ACTIVATION_RULES
            found = spec(letters.upper(), x.shape, rules)
            splits.update(zip(letters.upper(), found, strict=False))
            return found

        specs = jax.tree.map(spec_for, jax.tree.broadcast(tuple(inputs), arguments), arguments)
        return jax.shard_map(
            function,
            in_specs=specs,
            out_specs=jax.tree.map(lambda s: PartitionSpec(*map(splits.get, s)), outputs),
            axis_names=set(jax.sharding.get_abstract_mesh().explicit_axes),
            check_vma=False,
        )(*jax.reshard(arguments, specs))

    return mapped  # type: ignore[return-value]


def added(parts: jax.Array, leading: int = 1) -> jax.Array:
    """The sum of the devices' parts of a result, which its leading dimensions tell apart."""
    if math.prod(parts.shape[:leading]) == 1:  # XLA:CPU would spend a slow pass on it
        return parts[(0,) * leading]
    return parts.sum(tuple(range(leading)))


def _open_axes() -> dict[str, int]:
    """The axes of the current mesh that split anything, and that no `shard_map` has taken."""
    mesh = jax.sharding.get_abstract_mesh()
    return {axis: mesh.shape[axis] for axis in mesh.explicit_axes if mesh.shape[axis] > 1}
