import jax
import numpy as np
import pytest

import llm
from llm import hardware
from llm.inference.model import Model
from llm.sharding import MeshConfig, build_mesh
from tests.support import (
    logits_of_row,
    number_tokenizer,
    reference_folder,
    reference_inputs,
    tiny_model,
)

PROMPTS = [[5, 6, 7], list(range(3, 22)), [9], [4, 4]]


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("llama", {"data": 2, "fsdp": 2, "tensor": 2}),
        ("gemma2", {"context": 8}),
        ("bloom", {"context": 2, "tensor": 4}),
        ("mixtral", {"expert": 2, "context": 2, "tensor": 2}),
        ("qwen2_moe", {"expert": 4, "fsdp": 2}),
        ("t5", {"fsdp": 2, "context": 2, "tensor": 2}),
        ("bert", {"data": 2, "context": 2, "tensor": 2}),
    ],
)
def test_a_mesh_gives_transformers_logits_and_one_devices_tokens(tmp_path, use_devices, case, mesh):
    folder, (ids, decoder_ids, logits) = reference_folder(case, tmp_path), reference_inputs(case)
    alone = llm.load(folder, "float32")
    use_devices(8)
    split = llm.load(folder, "float32", mesh)
    np.testing.assert_allclose(logits_of_row(split, ids, decoder_ids), logits, atol=1e-4)
    if case == "bert":
        np.testing.assert_allclose(split.embed(PROMPTS), alone.embed(PROMPTS), atol=1e-5)
    else:
        options = {"max_new_tokens": 12, "top_k": 9, "seed": 1}
        expected = alone.generate(PROMPTS, **options)
        assert split.generate(PROMPTS, **options) == expected
        if case in ("llama", "t5"):
            options |= {"draft_tokens": 2}
            guessed = split.generate(PROMPTS * 3, draft=split, **options)
            assert guessed == alone.generate(PROMPTS * 3, draft=alone, **options)


def test_a_mesh_samples_a_large_vocabulary_as_one_device_does(use_devices):
    use_devices(2)
    alone = Model(*tiny_model(vocab_size=2400), number_tokenizer(2400))
    mesh = build_mesh(MeshConfig(data=2), hardware.devices())
    weights = jax.device_put(alone.weights, jax.NamedSharding(mesh, jax.P()))
    split = Model(alone.transformer, weights, alone.tokenizer, mesh)
    options = {"max_new_tokens": 6, "top_k": 9, "top_p": 0.8, "seed": 1}
    assert split.generate(PROMPTS, **options) == alone.generate(PROMPTS, **options)


def test_a_model_too_large_for_one_device_is_split(tmp_path, use_devices, monkeypatch):
    use_devices(8)
    folder = reference_folder("llama", tmp_path)
    assert llm.load(folder).mesh is None
    monkeypatch.setattr(hardware, "memory_bytes", lambda: 1000)
    embedding = llm.load(folder).params["embedding"]
    assert embedding.addressable_shards[0].data.size == embedding.size / 8
    with pytest.raises(llm.UserError, match="needs 2 devices, but there are 8"):
        llm.load(folder, mesh={"tensor": 2})
