import bz2
import gzip
import json
import lzma
import unicodedata
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.data import json_rows, readers
from llm.data.finding import find
from llm.data.formats import records
from llm.data.readers import File, ReadOptions, pieces, token_array
from llm.errors import UserError

TEXTS = ["one\ntwo", "셋"]
LINES = '{"text": "one\\ntwo"}\n{"text": "셋"}\n'.encode()
ZSTD = pyarrow.compress(LINES, "zstd", asbytes=True)


def documents(path, **options):
    found = []
    for piece in pieces(File(path, ReadOptions(**options))):
        found.append(piece.text if piece.first else found.pop() + piece.text)
    return found


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("A.JSONL", b"\xef\xbb\xbf\r\n" + LINES.replace(b"}\n", b"}\r\n\r\n")),
        ("a.jsonl", LINES.replace(b"text", b"Text") + b'{"text": " "}'),
        ("a.json", '[\n{"text": "one\\ntwo"},\n{"text": "셋"}]'.encode()),
        ("a.jsonl.gz", gzip.compress(LINES, mtime=0)),
        ("a.jsonl.bz2", bz2.compress(LINES)),
        ("a.jsonl.xz", lzma.compress(LINES)),
        ("a.jsonl.zst", ZSTD),
        ("a.csv", '\ufeff\r\nid;Text\r\n1;"one\ntwo"\r\n;\r\n2;셋'.encode()),
        ("a b 책.txt", "\ufeffone\r\ntwo\r\n\r\n셋".encode()),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert documents(tmp_path / name, separator="\n\n") == TEXTS


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS, "gap": ["x", None]}), path)
    assert documents(path, text_field="body") == TEXTS
    with pytest.raises(UserError, match=r"row 2: 'gap' must be a string"):
        documents(path, text_field="gap")


@given(st.text("ab- \n", max_size=80), st.sampled_from([None, "-", "--", "\n\n", "a-a-a-a-a-a"]))
def test_streaming_equals_splitting_the_whole_text(tmp_path_factory, text, separator):
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_text(text)
    with mock.patch.object(readers, "PIECE_LENGTH", 8):
        found = documents(path, separator=separator)
        assert all(len(piece.text) <= 8 for piece in pieces(File(path)))
    expected = text.split(separator) if separator else [text]
    assert list(filter(str.strip, found)) == list(filter(str.strip, expected))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", LINES + b'\n{"text": "cut\n', r"a\.jsonl:4: not valid JSON"),
        ("a.jsonl", LINES + b'{"body": "x"}', r"a\.jsonl:3: no field 'text' among \['body'\]"),
        ("a.jsonl", b'{"text": 5}', r"a\.jsonl:1: 'text' must be a string"),
        ("a.jsonl", b'{"text": "\\ud800"}', r"a\.jsonl:1: .* surrogate"),
        ("a.jsonl", b'"bare"', r"a\.jsonl:1: expected an object"),
        ("a.jsonl", b"[" * 100_000, r"a\.jsonl:1: JSON that cannot be read"),
        ("a.txt", b"fine\n" * 20_000 + b"caf\xe9", r"a\.txt:20001: this is not UTF-8"),
        ("a.txt", "text".encode("utf-16"), r"a\.txt:1: this is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES, mtime=0)[:-9], "cannot be read"),
        ("a.jsonl.zst", ZSTD[:-4], "cannot be read"),
        ("a.jsonl.zst", LINES, "cannot be read"),
        ("a.parquet", b"nothing", "cannot be read"),
        ("a.csv", b"id,text\n1,a\n2,b,c", r"a\.csv:3: expected 2 columns"),
        ("a.csv", b'text\n"open', r"a\.csv:2: not valid CSV"),
        ("a.zip", b"", "use text, JSON Lines or Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files_name_the_place(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        documents(tmp_path / name)


def test_paths_folders_and_globs(tmp_path):
    names = ["[x]/a.txt", "[x]/deep/b.txt", "c.txt", "[x]/.hidden"]
    paths = [tmp_path / name for name in names]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert find(f"{tmp_path}/[x]") == paths[:2]
    assert find(f"{tmp_path}/*.txt") == find(f"{tmp_path}/c.txt") == [paths[2]]
    assert find(f"{tmp_path}/**/*.txt") == paths[:3]
    with pytest.raises(UserError, match="only local paths"):
        find("s3://bucket/text")


def test_token_arrays_of_the_wrong_type_are_refused(tmp_path):
    np.arange(1, 99, dtype=np.uint32).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.save(tmp_path / "real.npy", np.ones(3))
    causes = {"a.bin": "token_dtype", "pickled.npy": "not a plain", "real.npy": "integers"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            token_array(File(tmp_path / name), 100)
    np.uint32([5, 70000]).tofile(tmp_path / "wide.bin")
    with pytest.raises(UserError, match="token_dtype"):
        token_array(File(tmp_path / "wide.bin"), 128000)
    assert token_array(File(tmp_path / "a.bin", ReadOptions(token_dtype="uint32")), 100)[-1] == 98


def test_quotation_marks_in_tsv(tmp_path):
    def read(content):
        (tmp_path / "a.tsv").write_text(content)
        return [values for _, values in records(tmp_path / "a.tsv", ["source", "target"])]

    assert read('"Go," I said.\t"Geh."\n') == [['"Go," I said.', '"Geh."']]
    assert read('a\t"""Geh"", bitte."\n') == [["a", '"Geh", bitte.']]
    assert read('"source"\t"target"\n"a"\t"b"\n') == [["a", "b"]]
    with pytest.raises(UserError, match=r"a\.tsv:2: a header must be the first line"):
        read("Title\t\nsource\ttarget\n")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(
    st.lists(st.dictionaries(st.text(), JSON_VALUES)),
    st.sampled_from([None, 1]),
    st.integers(1, 40),
)
def test_a_streamed_array_equals_a_parsed_one(tmp_path_factory, rows, indent, stretch):
    path = tmp_path_factory.mktemp("array") / "a.json"
    path.write_text(text := json.dumps(rows, indent=indent))
    with mock.patch.object(json_rows, "_STRETCH", stretch):
        assert [row for _, row in json_rows.json_rows(path)] == rows
        for broken in (text[:-1], text + "]"):
            path.write_text(broken)
            with pytest.raises(UserError, match="not valid JSON"):
                list(json_rows.json_rows(path))


@pytest.mark.parametrize(
    ("name", "one"), [("a.csv", "Text\r\nx\r\n"), ("a.jsonl", '{"text": "x"}\n')]
)
def test_files_that_were_joined(tmp_path, name, one):
    (tmp_path / name).write_bytes(2 * ("\ufeff" + one).encode())
    assert documents(tmp_path / name) == ["x", "x"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '{\n "data": []\n}', "one object on each line, or one array"),
        ("a.json", '[\n{"source": 1, "target": 2},\n{"source" 1}]', r"a\.json:3: not valid JSON"),
        ("a.tsv", "input\ttarget\na\tb\n", "no field 'source'"),
        ("a.csv", 'source,target\na,b\n"c,d\ne,f\ng,h\n', r"a\.csv:3: not valid CSV"),
    ],
)
def test_the_cause_and_its_line_are_named(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=cause):
        list(records(tmp_path / name, ["source", "target"]))


def test_limits_of_a_record(tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_text(
        '{"text": "x", "deep": ' + "[" * 200 + "]" * 200 + "}"
    )
    assert documents(path) == ["x"]
    monkeypatch.setattr(json_rows, "MAX_RECORD_LENGTH", 100)
    with pytest.raises(UserError, match="may have 100 characters"):
        documents(path)


def test_hangul_that_was_named_on_a_mac(tmp_path):
    (path := tmp_path / unicodedata.normalize("NFD", "책.txt")).write_text("x")
    assert [each.read_text() for each in find(f"{tmp_path}/책.txt")] == [path.read_text()]
