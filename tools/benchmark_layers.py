"""Times attention beside PyTorch's, and a layer of experts as their number grows, on a CPU.

python tools/benchmark_layers.py --peers .peers

Both are forward and backward in bfloat16, with a row on each core as in training. Contenders take
turns, and a ratio is the median over the rounds.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from benchmark_train import KEEP_MEMORY, WORKERS, Worker

from llm import hardware
from llm.model.config import ModelConfig
from llm.model.feed_forward import Mixture
from llm.ops.attention import attention
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring


class Timed:
    """`function(first, *others)` with its gradient by `first`, like a `Worker`."""

    def __init__(self, function: Callable[..., jax.Array], *inputs: Any) -> None:
        def both_ways(first: Any, *others: Any) -> Any:
            output, pull = jax.vjp(lambda first: function(first, *others), first)
            return output, pull(output)

        step = jax.jit(both_ways, compiler_options=hardware.compiler_options())
        self._step, self._inputs = step.lower(*inputs).compile(), inputs
        self.scratch = self._step.memory_analysis().temp_size_in_bytes
        self.seconds: list[float] = []

    def time(self, steps: int) -> None:
        start = time.perf_counter()
        for _ in range(steps):
            jax.block_until_ready(self._step(*self._inputs))
        self.seconds.append((time.perf_counter() - start) / steps)


def in_turns(contenders: list[Any], rounds: int, steps: int) -> list[float]:
    """Each one's time relative to the first's."""
    for _ in range(1 + rounds):
        for each in contenders:
            each.time(steps)
    for each in contenders:
        del each.seconds[0]  # in which the heap still grows
    return [float(np.median(np.divide(each.seconds, contenders[0].seconds))) for each in contenders]


def by_rows(x: Any, dtype: Any = None) -> jax.Array:
    return jax.device_put(np.asarray(x, dtype), jax.P("data"))


def normal(*shape: int) -> jax.Array:
    return by_rows(np.random.default_rng(0).normal(size=shape), jnp.bfloat16)


def attending(
    rows: int, length: int, heads: int, kv_heads: int, head_size: int, document: int = 0
) -> Timed:
    def attend(qkv: list[jax.Array], segments: jax.Array) -> jax.Array:
        return attention(*qkv, Mask(segments, segments), Scoring(head_size**-0.5))

    segments = np.tile(1 + np.arange(length) // (document or length), (rows, 1))
    qkv = [normal(rows, length, n, head_size) for n in (heads, kv_heads, kv_heads)]
    return Timed(attend, qkv, by_rows(segments, np.int32))


def mixing(rows: int, tokens: int, experts: int) -> Timed:
    """Each core keeps its own gradient, as it does until the end of a step."""
    layer = Mixture(ModelConfig(experts={"count": experts, "active": 2, "width": 512}))

    def mix(inputs: tuple) -> jax.Array:
        params, x = jax.tree.map(lambda y: y[0], inputs)
        return layer.apply({"params": params}, x[None], jnp.ones((1, len(x)), bool))[0]

    with jax.set_mesh(None):
        params = layer.init(jax.random.key(0), jnp.ones((1, 1, 384)), jnp.ones((1, 1), bool))[
            "params"
        ]
    copies = jax.tree.map(lambda x: by_rows(np.stack([x] * rows)), params)
    on_cores = jax.shard_map(mix, out_specs=jax.P("data"), check_vma=False)
    return Timed(on_cores, (copies, normal(rows, tokens // rows, 384)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="the folder of the peers' environments")
    parser.add_argument("--lengths", type=int, nargs="*", default=[512, 2048, 8192, 16384])
    parser.add_argument("--heads", type=int, nargs=3, default=[6, 2, 64], help="query, KV, size")
    parser.add_argument("--tokens", type=int, nargs="*", default=[4096, 16384], help="for experts")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    hardware.start()
    rows = jax.device_count()
    jax.set_mesh(jax.make_mesh((rows,), ("data",)))

    for length in args.lengths:
        shape = dict(
            zip(
                ("rows", "length", "heads", "kv_heads", "head_size"),
                (rows, length, *args.heads),
                strict=True,
            )
        )
        ours = attending(**shape)
        others = {"packed in 512s": attending(**shape, document=512)} if length == 8192 else {}
        with contextlib.ExitStack() as stack:
            for dtype in ("bfloat16", "float32") if args.peers else ():
                torch = [args.peers / "torch/bin/python", WORKERS / "torch_attention.py"]
                worker = Worker(["env", *KEEP_MEMORY, *torch], shape | {"dtype": dtype})
                others[f"PyTorch in {dtype}"] = stack.enter_context(contextlib.closing(worker))
            ratios = in_turns(
                [ours, *others.values()], args.rounds, max(1, 8192**2 // length**2 // 8)
            )
        print(
            f"attention, {rows} x {length:,}: {statistics.median(ours.seconds) * 1000:,.1f} ms, "
            f"{ours.scratch / 2**20:.0f} MiB of scratch a core",
            *(f"{name} takes {ratio:.2f}x" for name, ratio in zip(others, ratios[1:], strict=True)),
            sep="; ",
        )
    for tokens in args.tokens:
        few, many = mixing(rows, tokens, 8), mixing(rows, tokens, 64)
        _, ratio = in_turns([few, many], args.rounds, 3)
        milliseconds = statistics.median(few.seconds) * 1000
        print(f"experts, {tokens:,} tokens: 8 take {milliseconds:.0f} ms, and 64 take {ratio:.2f}x")


if __name__ == "__main__":
    main()
