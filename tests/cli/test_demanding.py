"""Files as people save them, folders that are not what they claim, and interrupts."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

import llm
from llm.checkpoint import conversion, digests
from llm.evaluate import shrinking
from llm.inference.generation import Job
from tests.cli.test_main import figures, run
from tests.support import column, reference_folder, train, write_post_run

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def model(tmp_path):
    return reference_folder("llama", tmp_path)


def interrupting(monkeypatch, owner, name, calls=0):
    """Ctrl-C arrives after so many calls."""
    original, left = getattr(owner, name), iter(range(calls))

    def call(*arguments, **options):
        if next(left, None) is None:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, call)


def test_a_run_file_from_windows_with_hangul_paths(run_file, tmp_path):
    clean, folder = train(run_file), tmp_path / "내 실험 #2"
    run_file.write_bytes(BOM + run_file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert column(train(run_file, f"run_dir={folder}")) == column(clean)
    llm.convert(folder, folder.with_name("내보낸 모델"), to="hf")
    assert llm.load(folder.with_name("내보낸 모델")).config.width == 32


@pytest.mark.parametrize("name", ["0000500", "2024_01", "1.10", "12:30", "7"])
def test_a_name_that_looks_like_a_number_stays_itself(run_file, name):
    config = llm.load_config(run_file, [f"run_dir={name}", "train.steps=0500", "seed=1_000"])
    assert (config.run_dir, config.train.steps, config.seed) == (name, 500, 1000)


@pytest.mark.parametrize("cache", ["cache", ".", ".."])
def test_a_cache_beside_the_training_files_is_not_trained_on(run_file, tmp_path, cache):
    (data := tmp_path / "data").mkdir()
    (tmp_path / "train.jsonl").rename(data / "train.jsonl")
    places = f"data.train={data}", f"data.cache_dir={data}/{cache}"
    train(run_file, *places)
    assert len(train(run_file, *places, "train.steps=7")) == 7


def test_pairs_in_a_spreadsheet_are_those_of_json_lines(tmp_path, capsys):
    run_file = write_post_run(tmp_path)
    table = tmp_path / "선호 쌍.csv"
    table.write_bytes(BOM + b"Prompt;Chosen;Rejected\r\n\r\nw12 w13;w12 w9;w10\r\n")
    command = "data", "show", run_file, "objective=dpo"
    shown = [figures(capsys, *command, *more) for more in ([], [f"data.train={table}"])]
    assert shown[0] | {"place": ""} == shown[1] | {"place": ""}


def test_a_model_whose_files_have_a_bom(model, tmp_path):
    ids = llm.load(model).generate("w5", max_new_tokens=3, temperature=0)[0].token_ids
    for file in model.glob("*.json"):
        file.write_bytes(BOM + file.read_bytes())
    exported = llm.convert(model, tmp_path / "exported", to="hf")
    assert llm.load(exported).generate("w5", max_new_tokens=3, temperature=0)[0].token_ids == ids
    assert (exported / "tokenizer.json").read_bytes().startswith(b"{")


@pytest.mark.parametrize("key", ["head_dim", "num_attention_heads", "vocab_size", "hidden_size"])
def test_absurd_sizes_are_refused(model, capsys, key):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {key: 2_000_000_000}))
    status, _, errors = run(capsys, "inspect", model)
    assert status == 2 and "less than or equal to" in errors


def test_huge_files_of_settings_are_refused_unread(model, run_file, capsys):
    os.truncate(model / "config.json", 1 << 40)
    os.truncate(run_file, 1 << 40)
    assert "at most 256 MiB" in run(capsys, "inspect", model)[2]
    assert "at most 4 MiB" in run(capsys, "train", run_file)[2]


def test_a_manifest_names_no_file_outside(model, tmp_path):
    manifest = llm.convert(model, tmp_path / "own") / "ropewalk.json"
    (tmp_path / "secret").write_bytes(b"")
    values = json.loads(manifest.read_text())
    values["digests"]["tokenizer"]["../../secret"] = digests.of_bytes(b"")
    manifest.write_text(json.dumps(values | {"seal": digests.seal(values)}))
    with pytest.raises(llm.UserError, match="secret is not what was saved"):
        llm.load(manifest.parent)


def test_an_interrupted_batch_prints_its_texts(model, capsys, monkeypatch):
    command = "generate", model, "--prompt", "w5", "--prompt", "w6", "--temperature", 0
    whole = figures(capsys, *command, "--stop", "never", "--max-new-tokens", 12)["outputs"]
    interrupting(monkeypatch, Job, "advance", calls=1)
    status, output, _ = run(capsys, *command, "--stop", "never", "--max-new-tokens", 12, "--json")
    assert status == 130 and json.loads(output)["interrupted"]
    assert json.loads(output)["outputs"][0]["token_ids"] == whole[0]["token_ids"][:4]


def test_an_interrupted_conversion_leaves_nothing(model, tmp_path, capsys, monkeypatch):
    interrupting(monkeypatch, conversion, "write_weights")
    assert run(capsys, "convert", model, tmp_path / "out/own")[0] == 130
    assert not list((tmp_path / "out").iterdir())


def test_a_quantized_model_outlasts_its_scoring(model, tmp_path, capsys, monkeypatch):
    interrupting(monkeypatch, shrinking, "perplexity")
    assert run(capsys, "quantize", model, tmp_path / "small", "--text", "absent.txt")[0] == 2
    assert run(capsys, "quantize", model, tmp_path / "small")[0] == 130
    assert llm.load(tmp_path / "small").in_force["quantization"] == "int8"


def test_an_interrupted_search_keeps_its_best(model, tmp_path, capsys, monkeypatch):
    for step in (1, 3):
        (tmp_path / f"{step}.txt").write_text(" ".join(f"w{5 + n * step % 30}" for n in range(99)))
    texts = "--text", tmp_path / "1.txt", "--held-out", tmp_path / "3.txt"
    command = "eval", "search", model, *texts, "--length", 32, "--original-length", 8
    assert run(capsys, *command, "--trials", 8, "--output", tmp_path / "whole.json")[0] == 0
    interrupting(monkeypatch, sys.modules["llm.evaluate.search"], "score", calls=8)
    assert run(capsys, *command, "--output", tmp_path / "cut.json")[0] == 130
    assert (tmp_path / "cut.json").read_text() == (tmp_path / "whole.json").read_text()


def test_the_version_is_the_newest_in_the_changelog(capsys):
    changelog = (Path(llm.__file__).parents[1] / "CHANGELOG.md").read_text()
    newest = changelog.split("\n## ")[1].split()[0]
    assert run(capsys, "--version")[:2] == (0, f"ropewalk {newest}\n")


def test_examples_are_copied_and_never_over_a_file(tmp_path, capsys):
    assert "ropewalk examples" in run(capsys, "train", tmp_path / "configs/sft.yaml")[2]
    run(capsys, "examples", tmp_path)
    assert llm.load_config(tmp_path / "configs/sft.yaml").objective.type == "sft"
    assert os.access(tmp_path / "launch/mpirun.sh", os.X_OK)
    (tmp_path / "configs/sft.yaml").write_text("mine")
    assert run(capsys, "examples", tmp_path)[0] == 0
    assert (tmp_path / "configs/sft.yaml").read_text() == "mine"
