"""Small models, corpora and runs for the tests."""

import json
import random
import shutil
from pathlib import Path

import jax
import numpy as np
import tokenizers

import llm
from llm.data.tokenizer import JsonTokenizer
from llm.model.config import Execution, ModelConfig
from llm.model.transformer import Transformer, layout_of

TINY = {"width": 32, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_width": 48, "vocab_size": 50}


def tiny_model(execution=None, **changes):
    """Norm weights are random too, so that a dropped one shows."""
    config = ModelConfig(**TINY | changes)
    random = np.random.default_rng(0)

    def sample(weight):
        return np.float32(random.normal(weight.fill, 0.3, weight.shape))

    params = jax.tree.map(lambda weight: jax.numpy.asarray(sample(weight)), layout_of(config))
    return Transformer(config, Execution(**execution or {})), params


def number_tokenizer(size=50, words=None):
    """The word "w7" is id 7. Id 2 is the end token."""
    vocabulary = {f"w{n}": n for n in words or range(size) if n != 2} | {"</s>": 2}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.add_special_tokens(["</s>"])
    return JsonTokenizer(model.to_str().encode())


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    return JsonTokenizer(model.to_str().encode())


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ {'user': 'w3', 'assistant': 'w4', 'system': 'w5'}"
    "[m.role] }} {{ m.content }} {{ eos_token }}{% endfor %}{{ ' w4 ' if add_generation_prompt }}"
)


def chat_tokenizer(size=50):
    """Both its template and its post-processor write the start token, w1."""
    model = tokenizers.Tokenizer.from_str(number_tokenizer(size).content.decode())
    model.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", None, [("w1", 1)])
    tokenizer = JsonTokenizer(model.to_str().encode())
    settings = {"chat_template": TEMPLATE, "bos_token": "w1", "eos_token": "</s>"}
    tokenizer.companions["tokenizer_config.json"] = json.dumps(settings).encode()
    return tokenizer


def sentences(count, seed=0):
    choose = random.Random(seed).choice
    parts = [
        ["The cat", "A dog", "My friend", "The old sailor"],
        ["sees", "likes", "follows", "paints"],
        ["the moon.", "a red boat.", "every bird.", "the long rope."],
    ]
    return [" ".join(map(choose, parts)) for _ in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_jsonl(path, texts):
    return write_rows(path, ({"text": text} for text in texts))


def write_run(folder):
    write_jsonl(folder / "train.jsonl", sentences(60))
    write_jsonl(folder / "valid.jsonl", sentences(9, seed=1))
    (folder / "run.yaml").write_text(f"""\
run_dir: {folder}/run
data: {{train: {folder}/train.jsonl, valid: {folder}/valid.jsonl}}
tokenizer: {{vocab_size: 400}}
model: {{width: 32, layers: 1, heads: 2}}
optimizer: {{type: adamw, learning_rate: 1e-2}}
train: {{steps: 6, batch_size: 8, seq_len: 16}}
checkpoint: {{every: 2, keep: null}}
dtype: float32
""")
    return folder / "run.yaml"


def write_post_run(folder, case="llama"):
    """Rows for every objective on dialogues. Good replies hold w9, and bad ones w10."""
    model = reference_folder(case, folder)
    chat_tokenizer(40).save(model)
    rows = [
        {"prompt": f"w{n} w{n + 1}", "completion": f"w{n} w9", "answer": 9}
        | {"chosen": f"w{n} w9", "rejected": "w10" + " w11" * (n % 3)}
        for n in range(12, 38)
    ]
    (folder / "run.yaml").write_text(f"""\
run_dir: {folder}/run
init_from: {model}
data: {{train: {write_rows(folder / "rows.jsonl", rows)}}}
optimizer: {{learning_rate: 1e-2}}
train: {{steps: 4, batch_size: 8, seq_len: 16}}
checkpoint: {{every: 2, keep: null}}
dtype: float32
""")
    return folder / "run.yaml"


SAYS_NINE = "rewards: {type: pattern, pattern: w9}, max_new_tokens: 6"
STAGES = {
    name: f"objective={{type: {name}, valid_fraction: 0.25, {settings}}}"
    for name, settings in {
        "sft": "",
        "dpo": "",
        "reward_model": "",
        "grpo": f"{SAYS_NINE}, group_size: 4, kl_coefficient: 0.01",
        "ppo": SAYS_NINE,
    }.items()
}


def figures_of(rows):
    """Without those that depend on the clock."""
    timed = ("tokens_per_second", "utilisation", "data_wait_seconds")
    return [{name: value for name, value in row.items() if name not in timed} for row in rows]


def train(run_file, *overrides, **options):
    """The rows of metrics.jsonl after training."""
    config = llm.load_config(run_file, overrides)
    llm.train(config, **options)
    return read_metrics(config.run_dir)


def read_metrics(run_dir):
    with open(f"{run_dir}/metrics.jsonl") as file:
        return [json.loads(line) for line in file]


def column(rows, name="loss"):
    return [row[name] for row in rows]


def assert_trees_close(actual, expected, tolerance=1e-5):
    """Each array to within `tolerance` of its largest entry."""

    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(np.asarray(b)).max())

    jax.tree.map(check, actual, expected)


REFERENCES = Path(__file__).parent / "checkpoint/references"
CASES = sorted(path.name for path in REFERENCES.iterdir())


def reference_folder(case, root, **changes):
    """A copy of a tiny model that transformers wrote, with a tokenizer and changes of config."""
    folder = shutil.copytree(REFERENCES / case, root / case)
    number_tokenizer(40).save(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def reference_inputs(case):
    """Ids, decoder ids or None, and the logits that transformers gave."""
    with np.load(REFERENCES / case / "expected.npz") as stored:
        return stored["ids"].tolist(), stored["decoder_ids"].tolist() or None, stored["logits"]


def logits_of_row(model, ids, decoder_ids=None):
    logits = model.logits([ids], decoder_ids=decoder_ids and [decoder_ids])[0]
    return logits[0] if model.config.labels else logits
