"""Against transformers itself, which runs in its own environment: `make test-peers`."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import llm
from llm import hub
from llm.checkpoint.folder import write_weights
from llm.checkpoint.hf.families import FAMILIES
from llm.checkpoint.hf.importing import _stored_tensors, read_config
from llm.checkpoint.sources import open_source
from llm.checkpoint.tensors import Tensor
from llm.data.tokenizer import IdsOnly
from llm.model.transformer import layout_of
from llm.model.weights import flatten
from tests.data.test_tokenizer import ours as trained
from tests.support import (
    CASES,
    REFERENCES,
    logits_of_row,
    reference_inputs,
    train,
)

ROOT = Path(__file__).parents[2]
TEXTS = [
    "The capital of France is Paris, and the capital of Italy is",
    "대한민국은 민주공화국이다.",
    "def f(x):\n\tif x:  \n        return 10\n\n",
    "  two spaces,   three \n",
]
REAL = [
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "google/flan-t5-small",
]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    script = ROOT / "tools/peers/transformers_reference.py"
    command, path = (
        [os.environ["ROPEWALK_PEER_PYTHON"], script, "serve"],
        tmp_path_factory.mktemp("peer"),
    )
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def ask(folder, ids, decoder_ids=None, greedy=0, texts=()):
            request = {"folder": str(folder), "logits": f"{path}/logits.npy", "greedy": greedy}
            request |= {"ids": ids, "decoder_ids": decoder_ids, "texts": texts}
            print(json.dumps(request), file=peer.stdin, flush=True)
            line = next(line for line in peer.stdout if line.startswith("RESULT "))
            answer = json.loads(line.removeprefix("RESULT "))
            assert "error" not in answer, answer
            return answer | {"logits": np.load(path / "logits.npy")}

        yield ask


@pytest.mark.parametrize("case", CASES)
def test_export_of_weights_that_were_never_imported(ask, tmp_path, case):
    config, random = read_config(REFERENCES / case)[1], np.random.default_rng(0)
    config = config.replace(tie_embeddings=False) if case == "t5_flan" else config
    params = jax.tree.map(
        lambda w: np.float32(random.normal(w.fill, 0.3, w.shape)), layout_of(config)
    )
    tensors = {name: Tensor(x.shape, x.dtype, x.__getitem__) for name, x in flatten(params).items()}
    write_weights(tmp_path, config, IdsOnly(40), tensors)
    ids, decoder_ids, _ = reference_inputs(case)
    theirs = ask(llm.convert(tmp_path, tmp_path / "hf", to="hf"), ids, decoder_ids)
    assert theirs["missing"] == theirs["unexpected"] == []
    ours = logits_of_row(llm.load(tmp_path, dtype="float32"), ids, decoder_ids)
    np.testing.assert_allclose(ours, theirs["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["small", "demo", "moe", "bert", "t5"])
def test_a_model_trained_here_loads_with_its_tokenizer(ask, tmp_path, name):
    (tmp_path / "korean.txt").write_text("\n".join(TEXTS * 5))
    data = f"data={{train: [{ROOT}/llm/data/*.py, {tmp_path}/korean.txt]}}"
    settings = (
        "train={steps: 2, batch_size: 2, seq_len: 64}",
        "model.layers=1",
        "tokenizer.vocab_size=900",
    )
    train(ROOT / f"configs/{name}.yaml", f"run_dir={tmp_path}/run", data, *settings)
    model = llm.load(tmp_path / "run", dtype="float32")
    texts = [*TEXTS, (ROOT / "llm/config.py").read_text()]
    ids = [model._prompt(text) for text in texts]
    decoder_ids = ids[1] if name == "t5" else None
    theirs = ask(
        llm.convert(tmp_path / "run", tmp_path / "hf", "hf"), ids[0], decoder_ids, texts=texts
    )
    assert (theirs["ids"], theirs["missing"], theirs["unexpected"]) == (ids, [], [])
    ours = logits_of_row(model, ids[0], decoder_ids)
    np.testing.assert_allclose(ours, theirs["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", sorted(FAMILIES.keys() - {"qwen2"}))
def test_our_tokenizer_survives_in_each_family(ask, tmp_path, case):
    source = open_source(REFERENCES / case)
    write_weights(tmp_path, source.model, trained(), source.tensors())
    export = llm.convert(tmp_path, tmp_path / "hf", to="hf")
    theirs = ask(export, *reference_inputs(case)[:2], texts=TEXTS)
    ending = [] if source.model.type == "decoder" else trained().ending
    assert theirs["ids"] == [trained().encode(text) + ending for text in TEXTS]


@pytest.mark.parametrize("name", REAL)
def test_a_real_checkpoint(ask, tmp_path, name):
    model, source = llm.load(name, dtype="float32"), hub.fetch(name, ["config.json"])
    kind = model.config.type
    prompt = (
        "translate English to German: The rope is long." if kind == "encoder_decoder" else TEXTS[0]
    )
    ids, greedy = model._prompt(prompt), 0 if kind == "encoder" else 24
    decoder_ids = [0, *ids[:8]] if kind == "encoder_decoder" else None
    theirs = ask(source, ids, decoder_ids, greedy, TEXTS)
    # transformers 5 rebuilds T5's tokenizer to drop trailing whitespace; we follow the file.
    texts = [text.rstrip() if "t5" in name else text for text in TEXTS]
    assert theirs["ids"] == [model._prompt(text) for text in texts]
    error = abs(logits_of_row(model, ids, decoder_ids) - theirs["logits"]).max()
    print(f"{name}: logits differ by {error:.1e}, of {abs(theirs['logits']).max():.0f}")
    assert error < 1e-5 * abs(theirs["logits"]).max()
    if greedy:
        (result,) = model.generate(prompt, max_new_tokens=greedy, temperature=0)
        assert result.token_ids == theirs["greedy"]
    del model

    export = llm.convert(llm.convert(name, tmp_path / "ours"), tmp_path / "hf", to="hf")
    family = read_config(source)[0]
    written, original = (_stored_tensors(folder, family) for folder in (export, source))
    for key, tensor in written.items():
        assert tensor.read(()).tobytes() == original[key].read(()).tobytes(), key
    again = ask(export, ids, decoder_ids, greedy, TEXTS)
    np.testing.assert_array_equal(again.pop("logits"), theirs.pop("logits"))
    assert set(again.pop("unexpected")) <= set(theirs.pop("unexpected"))
    assert again == theirs
