import gzip
import shutil
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import llm
from llm import buckets, files
from llm.checkpoint import folder as checkpoint_folder
from llm.data.finding import find
from tests import bucket
from tests.support import (
    column,
    number_tokenizer,
    read_metrics,
    reference_folder,
    sentences,
    train,
)


@pytest.fixture
def objects(tmp_path, monkeypatch):
    """The folder behind fake://b."""
    monkeypatch.setenv("FAKE_BUCKETS", str(tmp_path))
    monkeypatch.setattr(buckets, "LEASE_SECONDS", 0.6)
    bucket.install(monkeypatch.setattr)
    (tmp_path / "b/data").mkdir(parents=True)
    return tmp_path / "b"


def train_in_bucket(run_file, *overrides, **options):
    llm.train(llm.load_config(run_file, ["run_dir=fake://b/run", *overrides]), **options)
    return read_metrics(bucket.behind("b/run"))


def test_a_run_lives_in_a_bucket_with_its_data(run_file, objects, tmp_path):
    local = train(run_file)
    (objects / "data/a.jsonl.gz").write_bytes(
        gzip.compress((tmp_path / "train.jsonl").read_bytes())
    )
    (objects / "data/.hidden.txt").write_text("left out")
    pyarrow.parquet.write_table(
        pyarrow.table({"text": sentences(9, 1)}), objects / "data/v.parquet"
    )
    data = "data={train: 'fake://b/data', valid: 'fake://b/*/*.parquet', cache_dir: 'fake://b/t'}"
    first = train_in_bucket(run_file, data, "checkpoint.keep=2")
    again = train_in_bucket(run_file, data, "checkpoint.keep=2", from_step=4)
    for rows in (first, again):
        assert column(rows) == column(local)
        assert rows[-1]["valid_loss"] == local[-1]["valid_loss"]
    run = objects / "run"
    assert sorted(path.name for path in run.glob("checkpoints/0*")) == ["0000004", "0000006"]
    assert len(list(objects.glob("t/*/tokens-00000.bin"))) == 2
    assert (run / "loss.png").exists() and list(run.glob("tensorboard/events*"))
    assert len((run / "metrics.discarded.jsonl").read_text().splitlines()) == 2
    (aside,) = run.glob("set_aside/*/0000006")
    expected = llm.load(tmp_path / "run").logits([[5, 6]])
    for source in ("fake://b/run", f"fake://b/{aside.relative_to(objects)}"):
        np.testing.assert_array_equal(llm.load(source).logits([[5, 6]]), expected)


def test_a_save_that_was_cut_short_is_cleared_away(run_file, objects, monkeypatch, capsys):
    unbroken, describe = train(run_file), checkpoint_folder._describe

    def cut_short(*arguments, **details):
        if details["step"] == 4:
            raise OSError("the connection was lost")
        describe(*arguments, **details)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="connection"):
        patch.setattr(checkpoint_folder, "_describe", cut_short)
        train_in_bucket(run_file, "checkpoint.keep=1")
    assert (objects / "run/checkpoints/0000004/arrays").exists()
    assert column(train_in_bucket(run_file, "checkpoint.keep=1")) == column(unbroken)
    assert "resuming after step 2" in capsys.readouterr().err
    assert not (objects / "run/set_aside").exists()


def test_models_tokenizers_and_token_arrays_are_read_from_a_bucket(run_file, objects, tmp_path):
    original = reference_folder("llama", objects)
    llm.convert(original, objects / "converted")
    for name in ("llama", "converted"):
        actual = llm.load(f"fake://b/{name}").logits([[5, 6]])
        np.testing.assert_array_equal(actual, llm.load(original).logits([[5, 6]]))
    number_tokenizer().save(objects / "words")
    np.save(objects / "data/ids.npy", np.arange(400) % 50)
    rows = [
        train(
            run_file,
            f"run_dir={tmp_path}/{n}",
            f"tokenizer={root}/words",
            f"data={{train: '{root}/data'}}",
        )
        for n, root in enumerate(["fake://b", objects])
    ]
    assert column(rows[0]) == column(rows[1])


def test_a_changed_object_is_fetched_again(objects):
    for content in ("one", "two"):
        (objects / "data/a[1].txt").write_text(content)
        assert buckets.local_file(*find("fake://b/data")).read_text() == content
    shutil.rmtree(objects / "data")
    with pytest.raises(llm.UserError, match="no such file"):
        find("fake://b/data")


def test_a_lease_keeps_a_second_job_out(run_file, objects):
    lock = files.location("fake://b/run/.lock")
    with buckets.locked(lock, wait=False), pytest.raises(llm.UserError, match="another job"):
        train_in_bucket(run_file)
    assert not (objects / "run/checkpoints").exists()


def test_one_job_takes_over_a_lapsed_lease_and_its_holder_notices(objects):
    lock, outcomes, tried = files.location("fake://b/.lock"), [], threading.Barrier(4)

    def contend():
        try:
            with buckets.locked(lock, wait=False):
                outcomes.append("held")
                tried.wait()
        except llm.UserError:
            outcomes.append("refused")
            tried.wait()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "LEASE_SECONDS", 3600)  # a holder that has stalled
        stalled = buckets.locked(lock, wait=False)
        check = stalled.__enter__()
    check()
    threads = [threading.Thread(target=contend) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(outcomes) == ["held", "refused", "refused", "refused"]
    with pytest.raises(llm.UserError, match="another job"):
        check()
    stalled.__exit__(None, None, None)


@pytest.mark.parametrize("key", ["run_dir", "data.train", "data.cache_dir", "tokenizer"])
def test_other_schemes_are_refused(run_file, key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(llm.UserError, match="only local paths and gs://"):
        train(run_file, f"{key}=nowhere://b/x")
    assert not list(tmp_path.glob("nowhere*"))


def test_a_full_local_disk_leaves_the_shared_store_alone(run_file, objects, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    train(run_file, "data.cache_dir=fake://b/t")
    stamps = {file: files.stamp(file) for file in objects.glob("t/*/*.bin")}
    monkeypatch.setattr(buckets, "cache_folder", tmp_path.joinpath)
    monkeypatch.setattr(buckets, "_copy", full)
    with pytest.raises(OSError, match="No space"):
        train(run_file, "data.cache_dir=fake://b/t")
    assert len(stamps) == 4 and stamps == {file: files.stamp(file) for file in stamps}
