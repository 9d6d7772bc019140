import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llm
from llm.data.batches import training_batches
from llm.data.corruption import Spans
from llm.data.readers import File
from llm.data.store import open_store
from llm.data.tokenizer import JsonTokenizer
from llm.model.weights import flatten
from llm.objectives.supervised import (
    Classification,
    LanguageModel,
    MaskedLanguageModel,
    SequenceToSequence,
    SpanCorruption,
)
from llm.sharding import STATE_RULES, MeshConfig, build_mesh
from llm.tokens import Batch, Tokens
from llm.training.feeding import to_devices
from llm.training.optimizer import AdamW
from llm.training.step import Trainer
from tests.support import (
    assert_trees_close,
    number_tokenizer,
    reference_folder,
    sentences,
    tiny_model,
    train,
)

RENAMED = {b'"w49"': b'"<mask>"', b'"w48"': b'"<extra_id_0>"', b'"w47"': b'"<extra_id_1>"'}
CONTENT = number_tokenizer().content
for old, new in RENAMED.items():
    CONTENT = CONTENT.replace(old, new)
TOKENIZER = JsonTokenizer(CONTENT)
EXPERTS = {"count": 4, "shared_width": 8, "dense_layers": [0]}
KINDS = {
    "experts": (LanguageModel(), {"experts": EXPERTS, "window": 3, "global_layers": [0]}),
    "masked": (MaskedLanguageModel(), {"type": "encoder", "position": "alibi", "norm": "layer"}),
    "spans": (SpanCorruption(), {"type": "encoder_decoder", "position": "buckets"}),
    "pairs": (
        SequenceToSequence(source_field="text"),
        {"type": "encoder_decoder", "position": "learned", "max_length": 16, "biases": ["qkv"]},
    ),
    "labels": (
        Classification(labels=("a", "b")),
        {"type": "encoder", "head": "classes", "labels": ("a", "b"), "position": "sinusoidal"},
    ),
}


def rows_of(objective, path, length=16):
    store = open_store([File(path, columns=objective.columns(16))], TOKENIZER)
    return objective.rows(store, length, TOKENIZER, tiny_model()[0].config)


@pytest.fixture
def records(tmp_path):
    random = np.random.default_rng(0)

    def words():
        return " ".join(f"w{n}" for n in random.integers(3, 47, random.integers(1, 9)))

    rows = [{"text": words(), "target": words(), "label": "ab"[n % 2]} for n in range(60)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    return tmp_path / "a.json"


@pytest.mark.parametrize("kind", KINDS)
def test_mesh_micro_batch_scan_and_remat_change_nothing_even_with_dropout(records, kind):
    objective, architecture = KINDS[kind]
    batch = training_batches([(rows_of(objective, records), 1)], 8, seed=0, noisy=True)[0]

    def gradients(data, fsdp, micro, **execution):
        model, params = tiny_model(execution, dropout=0.2, **architecture)
        trainer = Trainer(model, objective, AdamW(), micro)
        mesh = build_mesh(MeshConfig(data=data, fsdp=fsdp), jax.devices()[: data * fsdp])
        with jax.set_mesh(mesh):
            specs = jax.tree.map(lambda w: w.spec(STATE_RULES), trainer.layout)
            sums, tree = jax.jit(trainer.gradients)(
                jax.device_put(params, specs), to_devices(batch)
            )
        return jax.device_get(sums), np.hstack([np.ravel(x) for x in jax.tree.leaves(tree)])

    assert_trees_close(gradients(2, 2, 1, scan=True, remat="full"), gradients(1, 1, 8))


def test_packed_pairs_equal_pairs_alone(tmp_path):
    (tmp_path / "a.tsv").write_text("w3 w4\tw5\nw6\tw7 w8 w9\n")
    objective = SequenceToSequence()
    model, params = tiny_model(type="encoder_decoder", position="buckets")
    packed = training_batches([(rows_of(objective, tmp_path / "a.tsv"), 1)], 1, seed=0)[0]
    logits = llm.Model(model, params, TOKENIZER).logits([[3, 4, 2], [6, 2]], [[0, 5], [0, 7, 8, 9]])
    scores = jax.nn.log_softmax(logits)
    expected = scores[0, [0, 1], [5, 2]].sum() + scores[1, [0, 1, 2, 3], [7, 8, 9, 2]].sum()
    sums = objective(model, params, packed)
    assert (sums.weight, sums.total) == (6, pytest.approx(-float(expected), rel=1e-5))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "w3 w4\tw5\n"),
        ("a.tsv", "\ufeff\r\nid\tTarget\tSOURCE\r\n1\tw5\tw3 w4\r\n\t\t\r\n"),
        ("a.csv", 'source;target\n"w3 w4";w5\nw9;\n'),
        ("a.jsonl", '{"source": "w3 w4", "target": "w5"}'),
    ],
)
def test_pairs_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    row = rows_of(SequenceToSequence(), tmp_path / name, 4).read(0, 0, None)
    assert (row.source.ids.tolist(), row.tokens.ids[:2].tolist()) == ([3, 4, 2, 0], [0, 5])
    assert (row.targets[:2].tolist(), row.weights.tolist()) == ([5, 2], [1, 1, 0, 0])


def test_bad_and_long_examples_are_reported(tmp_path, caplog):
    (tmp_path / "a.tsv").write_text("w3\tw4\nw3 w3 w3 w3\tw4\n")
    assert rows_of(SequenceToSequence(), tmp_path / "a.tsv", 3).count == 1
    assert "left out 1 of 2 pairs" in caplog.text
    with pytest.raises(llm.UserError, match="no pair fits"):
        rows_of(SequenceToSequence(), tmp_path / "a.tsv", 1)
    with pytest.raises(llm.UserError, match=r"a\.tsv:1: label 'w4' is not among"):
        rows_of(KINDS["labels"][0], tmp_path / "a.tsv")
    (tmp_path / "b.tsv").write_text("w3\tw4\nw5\n")
    with pytest.raises(llm.UserError, match=r"b\.tsv:2: expected 2 columns"):
        rows_of(SequenceToSequence(), tmp_path / "b.tsv")


def test_masking_hides_the_right_shares(tmp_path):
    np.save(tmp_path / "a.npy", np.resize(np.arange(3, 47), 40_000))
    row = rows_of(MaskedLanguageModel(), tmp_path / "a.npy", 40_000).read(
        0, 0, np.random.default_rng(0)
    )
    np.testing.assert_array_equal(row.targets, 3 + row.picks % 44)
    shown = row.tokens.ids[row.picks]
    assert len(set(row.picks)) == row.weights.sum() == 6000
    assert np.mean(shown == 49) == pytest.approx(0.8, abs=0.02)
    assert np.mean(shown == row.targets) == pytest.approx(0.1, abs=0.02)
    others = np.setdiff1d(np.arange(39_999), row.picks)
    np.testing.assert_array_equal(row.tokens.ids[others], 3 + others % 44)


@given(st.integers(2, 300), st.floats(0.01, 0.99), st.floats(1, 8), st.integers(0, 99))
def test_spans_put_back_give_the_text(length, rate, mean, seed):
    sentinels = list(range(-1, -21, -1))
    source, target = Spans(rate, mean).cut(
        list(range(length)), sentinels, np.random.default_rng(seed)
    )
    spans = {}
    for token in target:
        span = spans.setdefault(token, []) if token < 0 else [*spans.values()][-1]
        span += [token] * (token >= 0)
    assert [t for token in source for t in spans.get(token, [token])] == list(range(length))
    assert abs(len(target) - len(spans) - rate * length) <= 1
    assert all(spans.values())
    assert not any(a < 0 and b < 0 for a, b in itertools.pairwise(source))


def test_the_balance_loss_is_for_each_layer_and_moves_the_router():
    model, params = tiny_model(experts={"count": 2, "active": 1, "z_loss": 0})
    tokens = Tokens.padded([[5] * 4], 4)
    batch = Batch(tokens, tokens.ids, np.float32(tokens.segments))
    layers = [params["decoder"][f"layer_{n}"] for n in (0, 1)]

    def balance(params):
        return LanguageModel()(model, params, batch).metrics["balance_loss"] / 4

    gradients = flatten(jax.grad(balance)(params))
    assert abs(gradients["decoder.layer_1.experts.router.kernel"]).max() > 1e-3
    params["embedding"] = jnp.full_like(params["embedding"], 1e3)
    for layer, favour in zip(layers, ([9.0, 0.0], [0.0, 9.0]), strict=True):
        layer["experts"]["router"]["kernel"] = jnp.tile(jnp.array(favour), (32, 1))
    assert balance(params) == pytest.approx(2.0)


def test_a_bert_is_fine_tuned_as_a_classifier_and_exported(run_file, tmp_path):
    rows = [f"w{5 + n % 2} w{10 + n % 7}\t{['no', 'yes'][n % 2]}\n" for n in range(40)]
    (tmp_path / "a.tsv").write_text("".join(rows))
    metrics = train(
        run_file,
        *("model={}", "tokenizer={}", f"init_from={reference_folder('bert', tmp_path)}"),
        *("objective={type: classification, labels: ['no', 'yes']}", "checkpoint.every=99"),
        *(f"data={{train: {tmp_path}/a.tsv, valid: {tmp_path}/a.tsv}}", "train.steps=80"),
    )
    assert metrics[-1]["valid_accuracy"] == 1
    model = llm.load(llm.convert(tmp_path / "run", tmp_path / "hf", to="hf"))
    assert [next(iter(each)) for each in model.classify(["w5 w11", "w6 w12"])] == ["no", "yes"]


def test_a_translator_learns_and_generates(run_file, tmp_path):
    pairs = {text: text.split()[-1].upper() for text in sentences(40)}
    (tmp_path / "a.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs.items()))
    settings = "objective=seq2seq", "model.type=encoder_decoder", "checkpoint.every=999"
    train(
        run_file,
        *settings,
        f"data={{train: {tmp_path}/a.tsv}}",
        "train.steps=600",
        "optimizer.learning_rate=5e-3",
    )
    results = llm.load(tmp_path / "run").generate(list(pairs), temperature=0)
    assert [result.text for result in results] == list(pairs.values())


def test_an_moe_reports_its_load(run_file):
    row = train(run_file, "model.experts={count: 4}", "optimizer.type=muon")[-1]
    assert 0 <= row["expert_load_min"] < 1 < row["expert_load_max"] <= 2
    assert row["balance_loss"] > 0.9


def test_the_objective_must_suit_the_model(run_file):
    with pytest.raises(llm.UserError, match="use masked_lm or classification"):
        train(run_file, "model.type=encoder")


def test_fill_mask_and_embed(tmp_path):
    model = llm.Model(*tiny_model(type="encoder"), TOKENIZER)
    (best,) = model.fill_mask("<mask> w4", top_k=2)
    expected = np.asarray(jax.nn.softmax(model.logits([[49, 4, 2]])[0, 0]))
    assert list(best.values()) == pytest.approx(np.sort(expected)[:-3:-1])
    assert TOKENIZER.id_of(next(iter(best))) == expected.argmax()
    states = model.transformer.run(model.params, Tokens.padded([[3, 4, 2]], 3)).states[0]
    assert_trees_close(model.embed(["w3 w4", "w5 " * 20])[0], states.mean(0))
    assert_trees_close(model.embed("w3 w4", pooling="first")[0], states[0])
    with pytest.raises(llm.UserError, match="cannot generate"):
        model.generate("w3")


def test_a_router_that_picks_one_expert_still_learns_from_the_task():
    model, params = tiny_model(experts={"active": 1})
    gradients = jax.grad(lambda p: model.run(p, Tokens.padded([[5, 6]], 2)).hidden.sum())(params)
    assert abs(flatten(gradients)["decoder.layer_0.experts.router.kernel"]).max() > 1e-3
