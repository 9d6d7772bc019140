import json
import random
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import llm
from llm.checkpoint import digests
from llm.sharding import MeshConfig, build_mesh
from tests.support import column, reference_folder, train


def flip(file, bit):
    content = bytearray(file.read_bytes())
    content[bit // 8 % len(content)] ^= 1 << bit % 8
    file.write_bytes(content)


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def test_the_checksum_is_the_documented_one_on_any_mesh():
    values = np.random.default_rng(0).normal(size=(8, 6, 4)).astype(np.float32)
    total = 0
    for place, bits in enumerate(values.view(np.uint32).ravel().tolist()):
        x = (bits + place * 0x9E3779B1) % 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        total += x ^ x >> 16
    with jax.set_mesh(build_mesh(MeshConfig(fsdp=4, tensor=2), jax.devices())):
        split = jax.device_put(values, jax.P("fsdp", None, "tensor"))
        assert digests.of_arrays({"a": split, "b": values}) == dict.fromkeys("ab", total % 2**32)
    assert (
        len(set(digests.of_arrays({"a": values, "b": values[::-1], "c": jnp.int32(3)}).values()))
        == 3
    )


@pytest.mark.parametrize("kind", ["trained", "converted"])
def test_a_flipped_bit_never_gives_other_results(run_file, tmp_path, kind):
    original = tmp_path / "run/checkpoints/0000002"
    if kind == "trained":
        train(run_file, "train.steps=2")
    else:
        llm.convert(reference_folder("llama", tmp_path), original)
    expected = llm.load(original)
    names = sorted(
        p.relative_to(original) for p in original.rglob("*") if p.is_file() and p.stat().st_size
    )
    draw, refused = random.Random(0), 0
    for n, name in enumerate(names + [largest_file(original).relative_to(original)] * 6):
        copy = shutil.copytree(original, tmp_path / f"copy-{n}")
        flip(copy / name, draw.randrange(10**9))
        try:
            loaded = llm.load(copy)
        except llm.UserError as error:
            refused += 1
            assert str(copy) in str(error)
            with pytest.raises(llm.UserError):
                llm.convert(copy, tmp_path / "exported", to="hf")
        else:  # the bit was one that this load does not depend on
            jax.tree.map(np.testing.assert_array_equal, loaded.params, expected.params)
            assert (loaded.config, loaded.tokenizer.files) == (
                expected.config,
                expected.tokenizer.files,
            )
    assert refused >= 4


@pytest.mark.parametrize(
    "part", ["arrays/params", "arrays/optimizer", "tokenizer", "ropewalk.json"]
)
def test_a_resume_falls_back_and_says_so(run_file, tmp_path, capsys, part):
    unbroken = train(run_file)
    damaged = tmp_path / "run/checkpoints/0000006" / part
    flip(damaged if damaged.is_file() else largest_file(damaged), 20_001)
    with pytest.raises(llm.UserError, match=r"damaged|no checkpoint of step 6"):
        train(run_file, from_step=6)
    capsys.readouterr()
    assert column(train(run_file)) == column(unbroken)
    said = capsys.readouterr().err
    assert "0000006 is damaged" in said and "falling back" in said and "after step 4" in said
    assert len(list(tmp_path.glob("run/set_aside/*/0000006"))) == 1


@pytest.mark.parametrize("part", ["arrays", "ropewalk.json"])
def test_a_run_with_no_sound_checkpoint_does_not_start_again(run_file, tmp_path, part):
    train(run_file, "checkpoint.keep=1")
    damaged, rows = tmp_path / "run/checkpoints/0000006" / part, tmp_path / "run/metrics.jsonl"
    flip(damaged if damaged.is_file() else largest_file(damaged), 20_001)
    before = rows.read_text()
    with pytest.raises(llm.UserError, match="0000006 is damaged"):
        train(run_file, "checkpoint.keep=1")
    assert rows.read_text() == before


def test_a_later_format_is_not_taken_for_damage(run_file, tmp_path):
    train(run_file)
    manifest = tmp_path / "run/checkpoints/0000006/ropewalk.json"
    values = json.loads(manifest.read_text()) | {"format_version": 3}
    manifest.write_text(json.dumps(values | {"seal": digests.seal(values)}))
    with pytest.raises(llm.UserError, match="upgrade Ropewalk"):
        train(run_file)


@pytest.mark.parametrize(
    "failure", [OSError(5, "Input/output error"), ValueError("UNAVAILABLE: 503")]
)
def test_a_passing_failure_of_the_storage_is_not_damage(run_file, tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    train(run_file)
    monkeypatch.setattr("orbax.checkpoint.v1.load_checkpointables", fail)
    with pytest.raises(OSError, match="cannot read"):
        train(run_file)
    assert not (tmp_path / "run/set_aside").exists()
