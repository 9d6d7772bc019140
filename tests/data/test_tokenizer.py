import functools
import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from llm.data import readers
from llm.data.encoding import encode_files
from llm.data.readers import File
from llm.data.tokenizer import JsonTokenizer, SentencePiece, load_tokenizer
from llm.data.vocabulary import train_tokenizer
from llm.errors import UserError
from tests.support import sentences, write_jsonl

KOREAN = "대한민국은 민주공화국이다. 밧줄을 꼬는 긴 길."
CODE = "def f(x):\n\tif x:  \r\n        return 10\n\n"


@functools.cache
def ours():
    with tempfile.TemporaryDirectory() as folder:
        corpus = write_jsonl(Path(folder, "a.jsonl"), [*sentences(50), KOREAN, CODE] * 3)
        return train_tokenizer([File(corpus)], 400)


def with_dummy_prefix():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(50)),
        model_writer=model,
        model_type="bpe",
        vocab_size=60,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return SentencePiece(model.getvalue())


def byte_level():
    model = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    specials = ["<s>", "<|endoftext|>", "<end>"]
    model.train_from_iterator(sentences(50), 300, special_tokens=specials, show_progress=False)
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    model.enable_truncation(4)
    return JsonTokenizer(model.to_str().encode())


@given(st.text())
@example(KOREAN)
@example(CODE)
@example("  a\u2581b \u2581\u2581 \x00 <s> ｆｕｌｌ \u00a0🧵 e\u0301 ")
def test_a_trained_tokenizer_is_lossless(text):
    assert ours().decode(ours().encode(text)) == text


def test_more_characters_than_the_vocabulary_holds(tmp_path):
    text = "".join(map(chr, range(0xAC00, 0xAC00 + 3000)))
    tokenizer = train_tokenizer([File(write_jsonl(tmp_path / "a.jsonl", [text]))], 320)
    assert tokenizer.vocab_size <= 320
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("make", [ours, with_dummy_prefix, byte_level])
def test_a_long_document_has_the_tokens_of_one_call(tmp_path, monkeypatch, make):
    monkeypatch.setattr(readers, "PIECE_LENGTH", 40)
    tokenizer, text = make(), " ".join(sentences(40))
    (tmp_path / "a.txt").write_text(text)
    (chunk,) = encode_files([File(tmp_path / "a.txt")], tokenizer)
    assert chunk.ids.tolist() == [*tokenizer.encode(text), tokenizer.eos_id]
    assert chunk.starts.tolist() == [0]
    assert np.count_nonzero(chunk.ids == tokenizer.prefix[0]) == 1


@pytest.mark.parametrize("make", [ours, with_dummy_prefix, byte_level])
def test_a_long_document_without_spaces_loses_nothing(tmp_path, monkeypatch, make):
    monkeypatch.setattr(readers, "PIECE_LENGTH", 7)
    tokenizer, text = make(), "".join(sentences(20)).replace(" ", "")
    (tmp_path / "a.txt").write_text(text)
    (chunk,) = encode_files([File(tmp_path / "a.txt")], tokenizer)
    assert tokenizer.decode(chunk.ids.tolist()).lstrip() == text


def test_the_end_token_of_a_json_tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(byte_level().content)
    assert load_tokenizer(tmp_path).eos_id == 1
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')
    assert load_tokenizer(tmp_path).eos_id == 2
    assert load_tokenizer(tmp_path, "<s>").eos_id == 0
    with pytest.raises(UserError, match="no token '<none>'"):
        load_tokenizer(tmp_path, "<none>")


@pytest.mark.parametrize("name", ["a.model", "a.json"])
@pytest.mark.parametrize("content", ["", "junk"])
def test_a_file_that_is_no_tokenizer(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match="cannot be used as a tokenizer"):
        load_tokenizer(tmp_path / name)


def test_a_suffix_ends_documents_and_generation_alike():
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "[SEP]": 1, "E": 2}, "a"))
    model.post_processor = tokenizers.processors.TemplateProcessing(
        "$A [SEP]", None, [("[SEP]", 1)]
    )
    plain, chosen = (JsonTokenizer(model.to_str().encode(), eos) for eos in (None, "E"))
    assert (plain.ending, plain.stop_ids, chosen.ending, chosen.stop_ids) == ([1], [1], [2], [2])


def test_settings_beside_a_sentencepiece_model_are_followed_or_refused(tmp_path):
    ours().save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": false}')
    assert load_tokenizer(tmp_path).encode("cat") == ours().encode("cat")[1:]
    (tmp_path / "tokenizer_config.json").write_text('{"added_tokens_decoder": {"400": {}}}')
    with pytest.raises(UserError, match="adds tokens"):
        load_tokenizer(tmp_path)


def test_a_corpus_with_sentencepieces_reserved_character(tmp_path):
    tokenizer = train_tokenizer([File(write_jsonl(tmp_path / "a.jsonl", ["a \u2585 bar"]))], 300)
    assert tokenizer.decode(tokenizer.encode("\u2585")) == "\u2585"
