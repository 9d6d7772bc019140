import io
import json

import pytest

from llm.data.readers import prompts_in
from tests.cli.test_main import figures, run
from tests.support import TEMPLATE, reference_folder

GREEDY = ["--temperature", 0, "--max-new-tokens", 4]


@pytest.fixture
def folder(tmp_path):
    folder = reference_folder("llama", tmp_path)
    settings = {"chat_template": TEMPLATE, "bos_token": "w1", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffw3 w4\r\n\r\nw9\r\n"),
        ("a.jsonl", '{"prompt": "w3 w4"}\n\n{"Prompt": "w9"}'),
        ("a.csv", "id;Prompt\n1;w3 w4\n2;w9\n"),
    ],
)
def test_prompts_in_a_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert prompts_in(str(tmp_path / name)) == ["w3 w4", "w9"]


def test_a_chat_and_a_streamed_text_equal_the_batch(folder, tmp_path, capsys, monkeypatch):
    (tmp_path / "a.txt").write_text("w20 w21\nw9")
    found = figures(capsys, "generate", folder, "--prompts", tmp_path / "a.txt", "--chat", *GREEDY)
    first, second = (output["text"] for output in found["outputs"])
    streamed = run(capsys, "generate", folder, "--prompt=w9", "--chat", "--draft", folder, *GREEDY)
    assert streamed[1] == f"{second}\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("w20 w21\n\n/reset\nw9\n"))
    assert run(capsys, "chat", folder, *GREEDY)[1] == f"{first}\n{second}\n"


def test_the_retrieval_commands_print_a_row_for_each_length(folder, capsys):
    options = ["--length", "80,96", "--depths", 2, "--samples", 1]
    lines = run(capsys, "eval", "ruler", folder, "--task", "single_1", *options)[1].splitlines()
    assert [line.split()[:3] for line in lines[1:3]] == [
        ["single_1", n, "0%"] for n in ("80", "96")
    ]
    assert figures(capsys, "eval", "passkey", folder, *options)["effective_length"] is None
