"""Chooses how to run a job wherever the run file leaves it open, and refuses what cannot run."""

from typing import Any, NamedTuple

from jax.sharding import Mesh

from llm import hardware
from llm.errors import UserError
from llm.model.config import Execution, ModelConfig
from llm.model.cost import parameter_count
from llm.model.transformer import Transformer
from llm.sharding import MeshConfig, build_mesh
from llm.training.config import RunConfig
from llm.training.step import Trainer

# Bytes a parameter. The state is the master weight and two moments. A data replica also holds a
# gathered weight, a rounded one, a micro-batch's gradient and the sum of them.
_STATE_BYTES, _REPLICA_BYTES = 12, 14
_SHARE = 0.4  # of the memory, for the weights; as much again is for activations


class Plan(NamedTuple):
    mesh: Mesh
    trainer: Trainer

    def __str__(self) -> str:
        execution, device = self.trainer.model.execution, self.mesh.devices.flat[0]
        mesh = " x ".join(f"{axis} {size}" for axis, size in self.mesh.shape.items())
        return (
            f"{device.device_kind}, mesh {mesh}, {execution.dtype}, micro-batch "
            f"{self.trainer.micro_batch_size}, {'scanned' if execution.scan else 'unrolled'}, "
            f"remat {execution.remat}"
        )


def plan(config: RunConfig, model: ModelConfig) -> Plan:
    mesh = _mesh(config, model)
    rows, length = config.train.batch_size // mesh.size, config.train.seq_len
    dtype = config.dtype
    if dtype == "auto":
        dtype = "bfloat16" if hardware.has_bfloat16() else "float32"

    # Rough bytes that the backward pass keeps for one row.
    inner = model.experts.count * model.experts.width if model.experts else model.ffn_width
    layers = model.layers + model.encoder_layers
    kept = {
        "none": 12 * model.width + 8 * inner,
        "matmuls": 6 * model.width + 2 * inner,
        "full": model.width,
    }
    row_bytes = {k: n * layers * length * (4 if dtype == "float32" else 2) for k, n in kept.items()}
    room = _SHARE * hardware.memory_bytes() / (mesh.size if hardware.on_cpu() else 1)
    micro = config.train.micro_batch_size
    remat: Any = config.remat
    if remat == "auto":
        remat = next((k for k, size in row_bytes.items() if size * (micro or 1) <= room), "full")
    if micro is None:
        # A CPU is fastest when activations stay in its cache, an accelerator with large products.
        most = min((512 if hardware.on_cpu() else 16384) / length, room / row_bytes[remat])
        micro = _divisors(rows, most)[-1]
    scan = model.layers > 16 and not hardware.on_cpu() if config.scan == "auto" else config.scan
    execution = Execution(dtype=dtype, attention=config.attention, scan=scan, remat=remat)
    transformer = Transformer(model, execution)
    return Plan(mesh, Trainer(transformer, config.objective, config.optimizer, micro))


def _mesh(config: RunConfig, model: ModelConfig) -> Mesh:
    devices, memory, size = hardware.devices(), hardware.memory_bytes(), parameter_count(model)
    count = len(devices)
    if (least := size * (_STATE_BYTES + 4) / count) > memory:
        raise UserError(
            f"model: training {size:,} parameters takes over {least / 2**30:,.0f} GiB on each "
            f"device, which has {memory / 2**30:.0f}; shrink the model or add devices"
        )

    def fits(fsdp: int) -> bool:
        return size * (_STATE_BYTES / count + _REPLICA_BYTES / fsdp) <= _SHARE * memory

    # Replicas communicate once a step and FSDP in every layer, so use no more of it than needed.
    options = [n for n in _divisors(count, count) if model.width % n == 0]
    fsdp = next(filter(fits, options), options[-1])
    shape = config.mesh or MeshConfig(data=count // fsdp, fsdp=fsdp)
    mesh = build_mesh(shape, devices)
    if model.width % shape.fsdp:
        raise UserError(
            f"model.width ({model.width}) must be a multiple of mesh.fsdp ({shape.fsdp})"
        )
    batch, micro = config.train.batch_size, config.train.micro_batch_size or 1
    if batch % (count * micro):
        raise UserError(
            f"train.batch_size ({batch}) must be a multiple of the number of devices ({count}) "
            f"times train.micro_batch_size ({micro})"
        )
    if available := hardware.cpu_lanes():
        affordable = (_SHARE * memory / size - _STATE_BYTES) / _REPLICA_BYTES
        lanes = _divisors(batch // micro, min(len(available), affordable))[-1]
        return build_mesh(MeshConfig(data=lanes), available[:lanes])
    return mesh


def _divisors(number: int, most: float) -> list[int]:
    """Always holds 1."""
    return [n for n in range(1, max(1, min(number, int(most))) + 1) if number % n == 0]
