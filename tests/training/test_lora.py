import jax
import numpy as np
import pytest

import llm
from llm.checkpoint.sources import open_source
from llm.model.weights import flatten
from llm.training.feeding import to_devices
from llm.training.job import prepare
from tests.support import STAGES, assert_trees_close, column, train, write_post_run

IDS = [[1, 3, 20, 21, 2, 4, 9]]


def weights_of(source):
    return {name: tensor.read(()) for name, tensor in open_source(source).tensors().items()}


def test_only_the_targets_change_and_by_their_rank(tmp_path):
    run_file = write_post_run(tmp_path)
    rows = train(run_file, STAGES["sft"], "lora={rank: 2, targets: [query, down]}")
    whole = train(run_file, STAGES["sft"], f"run_dir={tmp_path}/whole", "train.steps=1")
    assert rows[0]["loss"] == pytest.approx(whole[0]["loss"])
    assert rows[-1]["valid_loss"] < rows[0]["initial_valid_loss"]
    before, after = weights_of(tmp_path / "llama"), weights_of(tmp_path / "run")
    changes = {name: after[name] - x for name, x in before.items() if (after[name] != x).any()}
    assert {name.split(".")[-2] for name in changes} == {"query", "down"} and len(changes) == 4
    ranks = {np.linalg.matrix_rank(x.reshape(len(x), -1), 1e-5) for x in changes.values()}
    assert ranks == {2}


@pytest.mark.parametrize(
    ("case", "quantize", "mesh"),
    [
        ("gpt2", "null", {}),
        ("llama", "int4", {}),
        ("llama", "int8", {"data": 2, "fsdp": 2, "tensor": 2}),
        ("qwen2_moe", "int8", {}),
        ("mixtral", "int4", {"expert": 2}),
    ],
    ids=str,
)
def test_gradients_are_those_of_the_merged_model(tmp_path, use_devices, case, quantize, mesh):
    """By the chain rule, from full training of the export."""
    run_file, lora = write_post_run(tmp_path, case), f"lora={{rank: 3, quantize: {quantize}}}"
    use_devices(int(np.prod([1, *mesh.values()])))
    settings = "objective=sft", f"mesh={mesh}", "train.steps=2"
    train(run_file, *settings, lora)
    llm.convert(tmp_path / "run", tmp_path / "merged")

    def gradients(resumed, *overrides):
        job = prepare(llm.load_config(run_file, [*settings, *overrides]), resumed)
        with jax.set_mesh(job.plan.mesh):
            state, batch = job.initial_state(), to_devices(job.batches[0])
            found = jax.jit(job.plan.trainer.gradients)(state.params, batch, state.frozen)
            return jax.device_get((found[0].total, flatten(found[1]), flatten(state.params)))

    total, found, adapters = gradients(open_source(tmp_path / "run"), lora)
    expected_total, full, _ = gradients(None, f"init_from={tmp_path}/merged")
    assert total == pytest.approx(expected_total, rel=1e-5)
    for stem in {name.rpartition(".")[0] for name in adapters}:
        a, b = adapters[f"{stem}.lora_a"].reshape(-1, 3), adapters[f"{stem}.lora_b"].reshape(3, -1)
        kernel = 32 / 3 * full[f"{stem}.kernel"].reshape(len(a), -1)
        own = found[f"{stem}.lora_a"].reshape(a.shape), found[f"{stem}.lora_b"].reshape(b.shape)
        assert_trees_close(own, (kernel @ b.T, a.T @ kernel), 1e-4)


def test_over_a_quantized_checkpoint(tmp_path):
    run_file = write_post_run(tmp_path)
    llm.quantize(tmp_path / "llama", tmp_path / "small", "int4", max_windows=1, length=16)
    settings = STAGES["grpo"], "dtype=bfloat16"
    own = train(run_file, *settings, "lora.quantize=int4", f"run_dir={tmp_path}/own")
    settings += "lora={}", f"init_from={tmp_path}/small"
    assert column(train(run_file, *settings), "grad_norm") == column(own, "grad_norm")
    assert column(train(run_file, *settings, from_step=2), "kl") == column(own, "kl")
    assert np.isfinite(llm.load(tmp_path / "run").logits(IDS)).all()


@pytest.mark.parametrize(
    ("case", "objective"),
    [
        ("llama", "reward_model"),
        ("llama", "{type: language_model}"),
        ("t5", "{type: seq2seq, source_field: prompt, target_field: chosen}"),
        ("bert", "{type: classification, labels: [8, 9], text_field: prompt, label_field: answer}"),
    ],
)
def test_any_objective_takes_adapters(tmp_path, case, objective):
    settings = f"objective={objective}", "lora={}", "data.text_field=chosen", "train.steps=8"
    losses = column(train(write_post_run(tmp_path, case), *settings, "model.dropout=0"))
    assert losses[-1] < 0.9 * losses[0]
    assert llm.convert(tmp_path / "run", tmp_path / "peft", to="peft").is_dir()
    merged = weights_of(llm.convert(tmp_path / "run", tmp_path / "hf", to="hf"))
    assert_trees_close(merged, weights_of(tmp_path / "run"), 0)
    with pytest.raises(llm.UserError, match="has no adapters"):
        llm.convert(tmp_path / "hf", tmp_path / "none", to="peft")


def test_a_plan_counts_frozen_weights(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, '
        '"intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}'
    )
    plans = [
        llm.plan(tmp_path, "h100", 1, [f"lora={x}"]) for x in ("null", "{}", "{quantize: int4}")
    ]
    assert [each["best"]["fits"] for each in plans] == [False, True, True]
    assert plans[1]["best"]["memory"]["state"] == pytest.approx(2 * 6.74e9 + 12 * 40e6, rel=0.01)
