"""The model as it was before the first step, against which DPO and RL measure the trained one."""

import json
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
            else {"folder": str(job.origin.folder if job.origin else ""), "digest": _digest(state)}
        )

    def params(self, state: State) -> Params:
        job, trainer = self._job, self._job.plan.trainer
        if trainer.adapter:
            state = state._replace(params=jax.tree.map(lambda x: x * 0, state.params))
        elif job.resumed:
            with hosts.watched("loading the reference", hosts.SLOW):
                state = job.first_weights(self.identity["folder"])
            if _digest(state) != self.identity["digest"]:
                raise UserError(
                    f"init_from: {job.config.init_from} no longer holds the weights that this run "
                    "started from, which are its reference; put them back, or start a new run"
                )
        return trainer.running(state)

    def measure(self, params: Params, batch: Batch) -> Any:
        """The objective's measures of a batch that every process holds. Padding is passed over."""
        strategy, size = self._job.plan.strategy, len(batch.weights)
        used = batch.weights.any(-1)
        rows, count = np.flatnonzero(used), strategy.mesh.row_shards * strategy.micro_batch_size
        parts = []
        for chosen in np.resize(rows, (-(-len(rows) // count), count)):
            with hosts.watched("scoring", hosts.SLOW):
                part = to_devices(jax.tree.map(lambda x: x[chosen], batch))  # noqa: B023
                parts.append(jax.device_get(self._measure(params, part)))

        def whole(*leaves: np.ndarray) -> np.ndarray:
            values = np.zeros((size, leaves[0].shape[1]), np.float32)
            values[rows] = np.concatenate(leaves)[: len(rows)]
            return values

        return jax.tree.map(whole, *parts)


def _digest(state: State) -> str:
    sums = digests.of_arrays(flatten([state.params, state.frozen]))
    return digests.of_bytes(json.dumps(sums).encode())
