"""The makers' figures for the accelerators that can be planned for."""

from typing import NamedTuple

from llm.errors import UserError

GPU_MEMORY_FRACTION = 0.9
"""What JAX is told to take of a GPU. The rest is for NCCL and CUDA's libraries."""


class Accelerator(NamedTuple):
    kind: str
    """A part of JAX's `device_kind`."""
    flops: float
    """Dense, in bfloat16."""
    memory: float
    """Bytes that a program can use."""
    island: int
    """How many share fast links: a node of GPUs, or the largest TPU slice."""
    fast: float
    slow: float
    """Bytes a second out of one device, inside its island and between islands."""
    latency: float = 2e-5
    """Seconds for any one collective."""


def _gpu(kind: str, teraflops: int, gib: float, fast: int, slow: int) -> Accelerator:
    memory = gib * 2**30 * GPU_MEMORY_FRACTION
    return Accelerator(kind, teraflops * 1e12, memory, 8, fast * 1e9, slow * 1e9)


def _tpu(kind: str, teraflops: int, gib: float, chips: int, fast: int, slow: float) -> Accelerator:
    return Accelerator(kind, teraflops * 1e12, (gib - 1) * 2**30, chips, fast * 1e9, slow * 1e9)


# Kinds are matched in this order.
ACCELERATORS = {
    "a100": _gpu("A100", 312, 79.1, 300, 25),
    "h100-pcie": _gpu("H100 PCIe", 756, 79.1, 64, 25),
    "h100-nvl": _gpu("H100 NVL", 835, 93.1, 64, 25),
    "h100": _gpu("H100", 989, 79.1, 450, 50),
    "h200-nvl": _gpu("H200 NVL", 835, 139.7, 64, 25),
    "h200": _gpu("H200", 989, 139.7, 450, 50),
    "b200": _gpu("B200", 2250, 178.3, 900, 50),
    "v4": _tpu("TPU v4", 275, 32, 4096, 270, 6.25),
    "v5e": _tpu("TPU v5 lite", 197, 16, 256, 180, 3.125),
    "v5p": _tpu("TPU v5", 459, 95, 8960, 540, 6.25),
    "v6e": _tpu("TPU v6 lite", 918, 32, 256, 360, 12.5),
}


def named(name: str) -> Accelerator:
    key = name.lower().removeprefix("tpu").lstrip("-_ ")
    if key not in ACCELERATORS:
        raise UserError(f"unknown hardware {name!r}; choose from {', '.join(ACCELERATORS)}")
    return ACCELERATORS[key]


def of_kind(device_kind: str) -> Accelerator | None:
    return next((each for each in ACCELERATORS.values() if each.kind in device_kind), None)
