"""Post-trained exports in transformers and PEFT: `make test-peers`."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import llm
from tests.support import number_tokenizer, train, write_post_run

IDS = [[5, 9, 30, 7, 12, 8]]
PAIRS = "{type: seq2seq, source_field: prompt, target_field: chosen}"


def peer(*arguments):
    script = Path(__file__).parents[2] / "tools/peers/trl_reference.py"
    return subprocess.check_output([os.environ["ROPEWALK_PEER_PYTHON"], script, *arguments])


@pytest.mark.parametrize(
    ("case", "objective", "targets", "kind"),
    [
        ("llama", "sft", None, "CausalLM"),
        ("llama", "reward_model", None, "SequenceClassification"),
        ("gpt2", "dpo", None, "CausalLM"),
        ("bloom", "sft", ["query", "value"], "CausalLM"),
        ("qwen2_moe", "sft", None, "CausalLM"),
        ("t5", PAIRS, None, "Seq2SeqLM"),
        ("bert", "masked_lm", None, "MaskedLM"),
    ],
)
def test_peft_gives_the_merged_models_logits(tmp_path, case, objective, targets, kind):
    run_file, lora = write_post_run(tmp_path, case), {"targets": targets} if targets else {}
    if case == "bert":
        file = tmp_path / case / "tokenizer.json"
        file.write_text(file.read_text().replace('"w6"', '"[MASK]"'))
    train(
        run_file, f"objective={objective}", f"lora={lora | {'rank': 3}}", "data.text_field=chosen"
    )
    folder = llm.convert(tmp_path / "run", tmp_path / "adapter", to="peft")
    peer("adapter", tmp_path / case, folder, f"AutoModelFor{kind}", tmp_path / "logits.npy")
    ours = llm.load(tmp_path / "run", "float32").logits(IDS, IDS if case == "t5" else None)
    ours = ours[:, -1] if objective == "reward_model" else ours
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), ours, atol=1e-4)


def test_exports_chat_and_score(tmp_path):
    run_file = write_post_run(tmp_path)
    (tmp_path / "llama/tokenizer_config.json").unlink()
    number_tokenizer(40).save(tmp_path / "llama")  # a base model's, with no template
    train(run_file, "objective={type: sft, chat: true}", "train.steps=30", "train.seq_len=32")
    (reply,) = llm.load(tmp_path / "run", "float32").generate("w20 w21", chat=True, temperature=0)
    folder = llm.convert(tmp_path / "run", tmp_path / "hf", to="hf")
    assert reply.stopped and json.loads(peer("chat", folder, "w20 w21")) == reply.token_ids
    train(run_file, "objective=reward_model", f"init_from={folder}", f"run_dir={tmp_path}/judge")
    folder = llm.convert(tmp_path / "judge", tmp_path / "judge-hf", to="hf")
    talk = [{"role": "user", "content": "w20"}, {"role": "assistant", "content": "w9"}]
    (score,) = llm.load(tmp_path / "judge", "float32").score([talk])
    assert float(peer("score", folder, "w20", "w9")) == pytest.approx(score, abs=1e-4)
