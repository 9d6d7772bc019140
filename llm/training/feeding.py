"""Takes batches to the devices. Each process reads only the rows that its own devices take."""

from typing import NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from llm.sharding import ACTIVATION_RULES, spec
from llm.tokens import Batch


class Share(NamedTuple):
    rows: tuple[int, ...]
    """In order. Processes that split a row between them each read all of it."""
    batch_size: int

    @classmethod
    def of(cls, mesh: Mesh, batch_size: int) -> Self:
        sharding = jax.NamedSharding(mesh, jax.P(ACTIVATION_RULES["B"]))
        parts = sharding.addressable_devices_indices_map((batch_size,)).values()
        rows = {row for index in parts if index for row in range(batch_size)[index[0]]}
        return cls(tuple(sorted(rows)), batch_size)

    @property
    def whole(self) -> Self:
        return self._replace(rows=tuple(range(self.batch_size)))


def to_devices(batch: Batch, share: Share | None = None) -> Batch:
    """`batch` holds the rows of `share`, or all. Call under a mesh."""

    def put(x: np.ndarray) -> jax.Array:
        rows, size = share or (range(len(x)), len(x))

        def part(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index
            wanted = range(size)[index[0]]
            return x[rows.index(wanted[0]) :][: len(wanted), index[1]]

        shape = (size, x.shape[1])
        sharding = jax.NamedSharding(jax.sharding.get_mesh(), spec("BT", shape))
        return jax.make_array_from_callback(shape, sharding, part)

    return jax.tree.map(put, batch)
