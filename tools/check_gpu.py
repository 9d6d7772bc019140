"""Runs every check and benchmark that needs a GPU, in under 8 minutes, and writes a table.

python tools/check_gpu.py --output gpu.md

Each part has a process and a time limit of its own, so a kernel that hangs costs only its part.
`--rehearse` runs small sizes on the XLA back ends, to try this script where there is no GPU.
"""

import argparse
import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from llm import hardware
from llm.data.tokenizer import IdsOnly
from llm.inference.model import Model
from llm.model.config import Execution, ModelConfig
from llm.model.transformer import Transformer, layout_of
from llm.model.weights import initialise
from llm.ops import grouped, trust
from llm.ops.attention import attend_with, blockwise, cudnn, hopper, trial
from llm.ops.attention.mask import Mask
from llm.ops.attention.scoring import Scoring
from llm.ops.grouped import hopper as grouped_hopper
from llm.ops.grouped import tiles

SECONDS = {
    "results": 70,
    "attention": 65,
    "experts": 30,
    "generation": 55,
    "dense": 110,
    "moe": 120,
}
REHEARSING = "--rehearse" in sys.argv
ATTENTION, GROUPED = (blockwise, tiles) if REHEARSING else (hopper, grouped_hopper)
OURS = functools.partial(attend_with, ATTENTION)


def row(name: str, measure: Callable[[], str], goal: str = "") -> None:
    try:
        result = measure()
    except Exception as error:
        result = f"FAILED: {type(error).__name__}: {' '.join(str(error).split()):.200}"
    print(f"| {name} | {result.replace('|', '/')} | {goal} |", flush=True)


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(len(shape)), shape, jnp.bfloat16)


def seconds(function: Callable[..., Any], *inputs: Any) -> float:
    """The median of five runs of ten calls, which are queued without waiting."""
    function, times = jax.jit(function), []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(10):
            result = function(*inputs)
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / 10)
    return float(np.median(times[1:]))


def rate(
    name: str, flops: float, function: Callable, inputs: tuple, goal: str = "", back: float = 2.5
) -> None:
    """`function` is differentiated by its first input. `back` is the gradient's cost."""

    def both_ways(first: Any, *others: Any) -> Any:
        output, pull = jax.vjp(lambda first: function(first, *others), first)
        return output, pull(output)

    def measure(call: Callable, count: float) -> str:
        return f"{count / seconds(call, *inputs) / 1e12:.4g} TFLOP/s"

    row(f"{name}, forward", lambda: measure(function, flops), goal)
    row(f"{name}, both ways", lambda: measure(both_ways, flops * (1 + back)))


def verdict(compare: Callable, *arguments: Any) -> str:
    error = trust.error(*compare(*arguments))
    return f"{'' if error < trust.TOLERANCE else 'FAILED: '}off by {error:.2%}"


def results() -> None:
    for variant in [
        trial.Variant(128),
        trial.Variant(64, causal=False, windowed=True, capped=True, biased=True),
        trial.Variant(128, windowed=True, capped=True),
        trial.Variant(128, short=True, biased=True),
        trial.Variant(64, short=True),
    ]:
        name = ", ".join(key for key, value in variant._asdict().items() if value is True)
        check = functools.partial(verdict, trial.compare, OURS, variant)
        row(f"Attention, heads of {variant.head_size}, {name}", check, "2%")
    for shape in [(1280, 640), (320, 1280)]:
        row(
            f"Grouped product, {shape}",
            functools.partial(verdict, grouped.compare, GROUPED, *shape),
            "2%",
        )


def attention() -> None:
    from jax._src.cudnn import fused_attention_stablehlo as fused  # its packed layout is private

    rows, length, heads = (1, 512, 2) if REHEARSING else (4, 8192, 32)
    qkv, scoring, document = (
        [normal(rows, length, heads, 128)] * 3,
        Scoring(128**-0.5),
        length // 16,
    )
    whole = jnp.ones((rows, length), jnp.int32)
    packed = whole + jnp.arange(length) // document

    def through(attend: Callable) -> Callable:
        return lambda qkv, segments: attend(*qkv, Mask(segments, segments), scoring)

    def cudnn_causal(qkv: list, _: Any) -> jax.Array:
        return jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="cudnn")

    def outputs() -> list[jax.Array]:
        return [jax.jit(each)(qkv, whole) for each in (through(OURS), cudnn_causal)]

    def cudnn_packed(qkv: list, _: Any) -> jax.Array:
        sizes, starts = (
            jnp.full((rows, 16), document),
            jnp.tile(jnp.arange(17) * document, (rows, 1)),
        )
        settings = {"scale": scoring.scale, "mask_type": fused.MaskType.PADDING_CAUSAL}
        return fused.dot_product_attention(
            *qkv, None, None, sizes, sizes, starts, starts, **settings
        )

    flops = 2 * rows * heads * length**2 * 128
    rate(f"Causal {length}, ours", flops, through(OURS), (qkv, whole), "600")
    rate(
        f"Packed in {document}s, ours",
        flops / 16,
        through(OURS),
        (qkv, packed),
        "2x the mask; level with the layout",
    )
    if not REHEARSING:
        row("Causal, ours against cuDNN", lambda: verdict(outputs), "2%")
        rate("Causal, cuDNN", flops, cudnn_causal, (qkv, whole))
        rate("Packed, cuDNN with a mask", flops / 16, through(cudnn.attend), (qkv, packed))
        rate("Packed, cuDNN's layout", flops / 16, cudnn_packed, (qkv, packed))

    def decode(batch: int, keys: int) -> str:
        q, cache, filled = (
            normal(batch, 1, 32, 128),
            normal(batch, keys, 8, 128),
            jnp.ones((batch, keys), int),
        )
        mask = Mask(filled[:, :1], filled, jnp.full(batch, keys - 1))
        return (
            f"{2 * cache.nbytes / seconds(OURS, q, cache, -cache, mask, scoring) / 1e9:,.0f} GB/s"
        )

    for batch, keys in [(1, 16 * length), (4 * rows, length)]:
        row(
            f"Decoding, {batch} x {keys:,} cached",
            functools.partial(decode, batch, keys),
            "3,350 is the peak",
        )


def experts() -> None:
    rows, width = (1024, 128) if REHEARSING else (32768, 4096)
    for count, inner in [(8, 7 * width // 2), (64, width // 2)]:
        inputs = (normal(rows, width), normal(count, inner, width)), jnp.full(count, rows // count)
        for name, backend in {"ours": GROUPED, "XLA's loop": tiles}.items():

            def multiply(operands: tuple, sizes: jax.Array, backend: Any = backend) -> jax.Array:
                return grouped.grouped_matmul(backend, True, *operands, sizes)

            rate(
                f"{count} experts of {inner}, {name}",
                2 * rows * width * inner,
                multiply,
                inputs,
                back=2,
            )


def generation() -> None:
    """Random weights are read as fast as trained ones."""
    sizes = {"width": 2048, "layers": 16, "kv_heads": 8, "ffn_width": 8192, "vocab_size": 128256}
    config = ModelConfig(**({"layers": 1, "vocab_size": 512} if REHEARSING else sizes))
    layout, transformer = layout_of(config), Transformer(config, Execution(dtype="bfloat16"))
    params = jax.tree.map(lambda x, w: x.astype(w.dtype("bfloat16")), initialise(layout, 0), layout)

    def measure() -> str:
        model = Model(transformer, params, IdsOnly(config.vocab_size))
        runs = (model.generate([[1]], max_new_tokens=256, temperature=0) for _ in range(3))
        rate = max(each.decode_tokens_per_second for each in runs)
        share = rate * sum(x.nbytes for x in jax.tree.leaves(params)) / 3.35e12
        return f"{rate:,.0f} tokens/s, {share:.0%} of an H100's bandwidth"

    row("Generation, 1B, one row", measure, "70%")


def training(name: str, workload: str, goal: str) -> None:
    def measure() -> str:
        size = ["--layers=1", "--width=128", "--seq-len=64"] if REHEARSING else []
        script = Path(__file__).with_name("benchmark_train.py")
        options = [f"--workload={workload}", "--batch-size=16", "--rounds=3", "--steps=2", *size]
        done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr[-200:])
        return ", ".join(re.findall(r"[\d,]+ tokens/s|utilisation .*|micro-batch.*", done.stdout))

    row(f"Training, {name}", measure, goal)


PARTS = {
    "results": results,
    "attention": attention,
    "experts": experts,
    "generation": generation,
    "dense": functools.partial(training, "dense 1B", "1b", "55%"),
    "moe": functools.partial(training, "2B with 8 experts", "2b-moe", "40%"),
}


def run_part(name: str) -> str:
    command = [sys.executable, __file__, f"--part={name}", *["--rehearse"] * REHEARSING]
    with tempfile.TemporaryFile("w+") as rows:
        with subprocess.Popen(command, stdout=rows, start_new_session=True) as part:
            try:
                ending = part.wait(SECONDS[name]) and f"it ended with status {part.returncode}"
            except subprocess.TimeoutExpired:
                ending = f"it was stopped after {SECONDS[name]} s"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(part.pid, signal.SIGKILL)
        rows.seek(0)
        return rows.read() + (f"| {name} | FAILED: {ending} | |\n" if ending else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, help="where the table goes, besides stdout")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part == "device":
        return print(hardware.devices()[0].device_kind)
    if args.part:
        return PARTS[args.part]()
    # This process never starts JAX, so that it takes none of the GPU's memory.
    device = subprocess.check_output(
        [sys.executable, __file__, "--part=device"], text=True, timeout=25
    ).strip()
    if device == "cpu" and not REHEARSING:
        sys.exit("JAX sees no GPU; install .[cuda], or pass --rehearse")
    table = f"{device}, jax {jax.__version__}\n\n| Work | Result | Goal |\n|---|---|---|\n"
    print(table, end="", flush=True)
    for name in args.only:
        table += (rows := run_part(name))
        print(rows, end="", flush=True)
        if args.output:
            args.output.write_text(table)
    sys.exit("FAILED" in table)


if __name__ == "__main__":
    main()
