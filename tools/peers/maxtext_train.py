"""Benchmark worker that times MaxText's own train step on a CPU.

Run it without a network, in the environment that install.sh makes:

    unshare -n DIR/maxtext/bin/python maxtext_train.py WORKLOAD_JSON

It prints a RESULT line once warm, then one for each step count read from stdin.
The workload's optional "options" object overrides MaxText config keys.
"""

import json
import os
import sys
import tempfile
import time
from importlib.metadata import version
from typing import Any

# Set before the imports, or JAX and MaxText look for cloud services.
os.environ.update(DECOUPLE_GCLOUD="TRUE", JAX_PLATFORMS="cpu")

import jax
from flax import linen, nnx
from maxtext.trainers.pre_train import train
from maxtext.utils import max_utils, sharding, train_utils
from precision import DTYPE

SETTINGS = """
    hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic enable_checkpointing=false
    enable_goodput_recording=false monitor_goodput=false enable_tensorboard=false log_config=false
    attention=dot_product megablox=false decoder_block=llama2 logits_via_embedding=true
    opt_type=adamw gradient_clipping_threshold=1.0 enable_dropout=false packing=false
    scan_layers=false remat_policy=none
"""
KEYS = {
    "width": "base_emb_dim",
    "layers": "base_num_decoder_layers",
    "heads": "base_num_query_heads",
    "kv_heads": "base_num_kv_heads",
    "head_size": "head_dim",
    "ffn_width": "base_mlp_dim",
    "vocab_size": "vocab_size",
    "seq_len": "max_target_length",
    "micro_batch_size": "per_device_batch_size",
}


def main(workload: dict[str, Any], scratch: str) -> None:
    settings: dict[str, Any] = dict(pair.split("=") for pair in SETTINGS.split())
    settings |= {theirs: workload[ours] for ours, theirs in KEYS.items()}
    settings["gradient_accumulation_steps"] = workload["batch_size"] // workload["micro_batch_size"]
    if experts := workload["experts"]:
        settings |= {"decoder_block": "mixtral", "num_experts": experts}
        settings |= {"num_experts_per_tok": workload["active"]}
        settings |= {"base_moe_mlp_dim": workload["ffn_width"]}
    # An empty compilation cache keeps compile_seconds comparable between runs.
    settings |= {"run_name": "peer", "base_output_directory": scratch, "jax_cache_dir": scratch}
    settings |= {"dtype": DTYPE} | workload.get("options", {})
    config, recorder = train.initialize(["", *(f"{k}={v}" for k, v in settings.items())])
    setup = train_utils.setup_train_loop(config, recorder)
    _, _, layout, _, mesh, _, _, loader, _, _, state = setup
    parameters = max_utils.calculate_num_params_from_pytree(nnx.state(state.model, nnx.Param))
    graph, state = nnx.split(state)
    params_layout, layout = sharding.maybe_update_params_sharding_with_opt(config, layout)
    step, _ = train_utils.jit_train_and_eval_step(
        config, graph, mesh, state, layout, train.train_step, params_shardings=params_layout
    )
    batch = loader.load_next_batch()

    def run(steps: int) -> float:
        nonlocal state
        start = time.perf_counter()
        with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
            for _ in range(steps):
                state, metrics = step(state, batch)
                # MaxText silently drops rows beyond its own batch size, which would look fast.
                tokens = int(metrics["scalar"]["learning/total_weights"])
                if tokens != workload["batch_size"] * workload["seq_len"]:
                    sys.exit(f"a step covered {tokens} tokens, not batch_size x seq_len")
        jax.block_until_ready(state)
        return time.perf_counter() - start

    first, second = run(1), run(1)
    report(compile_seconds=first - second, parameters=parameters, version=version("maxtext"))
    for line in sys.stdin:
        report(seconds=run(int(line)))


def report(**result: object) -> None:
    print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(json.loads(sys.argv[1]), directory)
