"""The real lm-evaluation-harness on local tasks, against its own transformers back end."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.support import sentences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_target": 0,
        "doc_to_choice": "endings",
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "long",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": [",", " the"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.mark.parametrize("options", [[], ["--apply_chat_template"]])
def test_every_answer_equals_that_of_transformers(tmp_path, options):
    starts = ["The capital of France is", "One, two, three,", "Water boils at", "안녕하세요"]
    rows = [
        {"start": s, "endings": ["Paris", "four, five"], "long": " ".join(sentences(20, n))}
        for n, s in enumerate(starts)
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        common = {
            "task": name,
            "test_split": "test",
            "doc_to_text": "start",
            "doc_to_target": "start",
        }
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(source | common | task))

    def answers(side, *command):
        shared = ["--tasks", ",".join(TASKS), "--include_path", tmp_path, "--log_samples", *options]
        offline = os.environ | {"HF_DATASETS_OFFLINE": "1"}
        subprocess.run(
            [*command, *shared, "--output_path", tmp_path / side], check=True, env=offline
        )
        files = sorted((tmp_path / side).rglob("samples_*.jsonl"))
        return [
            [json.loads(line)["resps"] for line in file.read_text().splitlines()] for file in files
        ]

    ours = answers(
        "ours",
        sys.executable,
        "-m",
        "llm",
        "eval",
        "harness",
        MODEL,
        "--dtype=float32",
        "--max-length=64",
    )
    settings = f"pretrained={MODEL},dtype=float32,max_length=64"
    peer = os.environ["ROPEWALK_PEER_PYTHON"]
    theirs = answers(
        "theirs", peer, "-m", "lm_eval", "--model=hf", "--device=cpu", "--model_args", settings
    )
    (choices, rolled, written), expected = ours, theirs
    assert written == expected[2]
    for found, wanted in zip(choices, expected[0], strict=True):
        for [(score, greedy)], [(its_score, its_greedy)] in zip(found, wanted, strict=True):
            assert (float(score), greedy) == (pytest.approx(float(its_score), abs=1e-3), its_greedy)
    assert [float(r[0][0]) for r in rolled] == pytest.approx(
        [float(r[0][0]) for r in expected[1]], rel=1e-5
    )
    assert len(rolled) == 4
