"""The model as it was before the first step, against which DPO and RL measure the trained one."""

import json
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from llm.checkpoint import digests
from llm.cluster import hosts
from llm.errors import UserError
from llm.model.weights import Params, flatten
from llm.tokens import Batch
from llm.training.feeding import to_devices
from llm.training.job import Job
from llm.training.step import State


class Reference:
    """A resumed run reads its weights again. Under adapters they have never changed."""

    def __init__(self, job: Job, state: State) -> None:
        self._job, trainer = job, job.plan.trainer
        self._measure = jax.jit(trainer.measure, compiler_options=trainer.compiler_options)
        self.identity: dict[str, str] = (
            job.resumed.manifest.run["reference"]
            if job.resumed
            else {
                "folder": str(job.origin.folder if job.origin else ""),
                "digest": digest(state.params, state.frozen),
            }
        )

    def params(self, state: State) -> Params:
        job, trainer = self._job, self._job.plan.trainer
        if trainer.adapter:
            state = state._replace(params=jax.tree.map(lambda x: x * 0, state.params))
        elif job.resumed:
            with hosts.watched("loading the reference", hosts.SLOW):
                state = job.first_weights(self.identity["folder"])
            if digest(state.params, state.frozen) != self.identity["digest"]:
                raise UserError(
                    f"init_from: {job.config.init_from} no longer holds the weights that this run "
                    "started from, which are its reference; put them back, or start a new run"
                )
        return trainer.running(state)

    def measure(self, params: Params, batch: Batch) -> Any:
        """The objective's measures of a batch that every process holds. Padding is passed over."""
        strategy, size = self._job.plan.strategy, len(batch.weights)
        rows = np.flatnonzero(batch.weights.any(-1))
        count, parts = strategy.mesh.row_shards * strategy.micro_batch_size, []
        used = jax.tree.map(lambda x: np.pad(x[rows], [(0, -len(rows) % count), (0, 0)]), batch)
        for start in range(0, len(rows), count):
            with hosts.watched("scoring", hosts.SLOW):
                part = to_devices(jax.tree.map(itemgetter(slice(start, start + count)), used))
                parts.append(jax.device_get(self._measure(params, part)))

        def whole(*leaves: np.ndarray) -> np.ndarray:
            values = np.zeros((size, leaves[0].shape[1]), np.float32)
            values[rows] = np.concatenate(leaves)[: len(rows)]
            return values

        return jax.tree.map(whole, *parts)


def digest(*trees: Any) -> str:
    sums = digests.of_arrays(flatten(trees))
    return digests.of_bytes(json.dumps(sums).encode())
