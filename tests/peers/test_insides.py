"""Inspection of real checkpoints against transformers: `make test-peers`."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import llm
from tests.inspection.test_inspect import assert_same_inside

GPT2 = "openai-community/gpt2"


def peer(*arguments):
    script = Path(__file__).parents[2] / "tools/peers/transformers_reference.py"
    return subprocess.check_output([os.environ["ROPEWALK_PEER_PYTHON"], script, *arguments])


@pytest.mark.parametrize("name", [GPT2, "google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_maps_and_states(name, tmp_path):
    peer("insides", tmp_path, tmp_path / "found.npz", name)
    with np.load(tmp_path / "found.npz") as stored:
        assert_same_inside(llm.load(name, "float32"), name, stored, 1e-4)


def test_the_same_induction_heads_stand_out():
    ours, theirs = llm.load(GPT2, "float32").induction_scores(), json.loads(peer("induction", GPT2))
    best = [set(np.argsort(scores, axis=None)[-5:]) for scores in (ours, theirs)]
    assert best[0] == best[1] and abs(ours - theirs).max() < 0.1
