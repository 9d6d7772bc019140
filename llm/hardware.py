"""Starts JAX on its fast settings, and says what the devices can do."""

import contextlib
import ctypes
import functools
import os
import platform
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from llm import accelerators
from llm.accelerators import Accelerator
from llm.cluster import hosts
from llm.errors import UserError
from llm.files import cache_folder

MAX_CPU_LANES = 16
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@functools.cache
def cpu_lanes() -> tuple[Any, ...]:
    """The JAX devices that we split this machine's CPU into; empty if we did not.

    Cores that each train on their own rows wait for one another far less than cores that share
    every product. The split is possible only before JAX's first operation, and a device count
    that the user has set is left alone.
    """
    chosen = jax.config.jax_num_cpu_devices != -1 or "device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    if chosen or hosts.count() > 1:
        return ()
    try:
        jax.config.update("jax_num_cpu_devices", min(cores(), MAX_CPU_LANES))
    except RuntimeError:
        return ()
    # XLA aborts when one device has waited a minute for another, as a lane may in a long step.
    patience = [
        f"--xla_cpu_collective_call_{k}_timeout_seconds=86400" for k in ("warn_stuck", "terminate")
    ]
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = " ".join([*patience, flags])
    try:
        return tuple(jax.devices()) if jax.default_backend() == "cpu" else ()
    finally:
        os.environ["XLA_FLAGS"] = flags  # XLA has read them, and child processes need not


@functools.cache
def start() -> None:
    """Call before the first JAX operation, and before threads have made malloc arenas."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        _keep_freed_memory()
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault(
            "XLA_PYTHON_CLIENT_MEM_FRACTION", str(accelerators.GPU_MEMORY_FRACTION)
        )
    hosts.join()
    # Only process 0 fills the cache, and on GPUs the others would wait for its share of the tuning.
    if jax.config.jax_compilation_cache_dir is None and hosts.all_see(cache_folder("xla")):
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    cpu_lanes()
    if jax.process_count() != hosts.count():
        raise UserError(
            f"these devices belong to {jax.process_count()} hosts, which have not joined; "
            "set ROPEWALK_CLUSTER to gcetpu or gketpu"
        )


def _keep_freed_memory() -> None:
    """XLA:CPU frees its scratch memory after each step, and glibc would return it to the kernel.

    Faulting it in again costs a tenth of a step. Only the main arena can keep blocks of that size,
    and many threads would queue for its lock, so this is for small machines.
    """
    if cores() <= 4:
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in {trim_threshold: -1, mmap_max: 0, arena_max: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def devices() -> list[Any]:
    """The devices that a mesh is counted in. A CPU that we split into lanes counts as one."""
    start()
    return list(cpu_lanes()[:1] or jax.devices())


def target() -> Any:
    """The kind of device that is compiled for: the current mesh's, which may only be described."""
    return jax.sharding.get_abstract_mesh().abstract_device or devices()[0]


def on_cpu() -> bool:
    return target().platform == "cpu"


def cores() -> int:
    return os.process_cpu_count() or 1


def memory_bytes() -> int:
    """The memory of one accelerator, or of the host."""
    return (_own_device().memory_stats() or {}).get("bytes_limit") or _host_memory()


def _host_memory() -> int:
    """A container may have less than its host."""
    with contextlib.suppress(OSError, ValueError):  # the file holds "max" if there is no limit
        return min(psutil.virtual_memory().total, int(_CONTAINER_LIMIT.read_text()))
    return psutil.virtual_memory().total


def accelerator() -> Accelerator:
    """The devices as the planner sees them. Unknown ones get the proportions of a PCIe card."""
    known = accelerators.of_kind(devices()[0].device_kind) or accelerators.ACCELERATORS["h100-pcie"]
    if on_cpu():
        known = known._replace(flops=3e11, fast=1e9, slow=1e9, latency=1e-3)
    islands = len({getattr(device, "slice_index", 0) for device in devices()})
    memory = min(hosts.gather(memory_bytes()))  # all must come to the same plan
    return known._replace(memory=memory, island=len(devices()) // islands)


def _own_device() -> Any:
    return next(device for device in devices() if device.process_index == jax.process_index())


@functools.cache
def has_bfloat16() -> bool:
    """Whether products in bfloat16 are native here. Emulated, they are slower than float32."""
    return all(hosts.gather(_has_bfloat16(_own_device())))


def _has_bfloat16(device: Any) -> bool:
    if device.platform == "gpu":
        return not device.compute_capability.startswith(("5.", "6.", "7."))
    if device.platform == "cpu":
        with contextlib.suppress(FileNotFoundError):
            return "avx512_bf16" in Path("/proc/cpuinfo").read_text()
        return False
    return True


def jit(**settings: Any) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for inference. Its compiler options are not known until there are devices."""

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.cache
        def for_platform(_: bool) -> Any:
            return jax.jit(function, compiler_options=compiler_options(hoist=False), **settings)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return for_platform(on_cpu())(*arguments)

        call.lower = lambda *arguments: for_platform(on_cpu()).lower(*arguments)  # type: ignore[attr-defined]
        return call

    return decorate


def compiler_options(hoist: bool = True) -> dict[str, Any]:
    # Out of a loop, XLA would hoist a float32 copy of all the weights.
    hoisting = "while-loop-invariant-code-motion,while-loop-expensive-invariant-code-motion"
    options = {} if hoist else {"xla_disable_hlo_passes": hoisting}
    return options | ({"xla_cpu_prefer_vector_width": 512} if on_cpu() else {})


@functools.cache
def peak_flops(dtype: str) -> float:
    """FLOP/s of all devices together: the makers' figure, or else that of a large product."""
    device, count = _own_device(), hosts.count() if on_cpu() else len(devices())
    if known := accelerators.of_kind(device.device_kind):
        return known.flops * count
    size = 1536 if on_cpu() else 8192
    product = jax.jit(lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32))
    matrix = jnp.ones((size, size), dtype, device=device)
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        product(matrix).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds) * count


def peak_memory_bytes() -> int:
    """The most that one accelerator, or this process, has held so far."""
    if stats := _own_device().memory_stats():
        return stats["peak_bytes_in_use"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if platform.system() == "Darwin" else peak * 1024
