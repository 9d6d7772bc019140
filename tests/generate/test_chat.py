import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from llm.data import chat
from llm.data.tokenizer import JsonTokenizer
from llm.errors import UserError
from llm.generate.text import Transcript
from llm.inference.generation import _stops
from llm.inference.model import Model
from tests.support import byte_tokenizer, chat_tokenizer, number_tokenizer, tiny_model

USER = [{"role": "user", "content": "w20 w21"}]


@given(
    st.text("ab 한글é🙂\n", max_size=30), st.text("a한 ", min_size=1, max_size=3), st.integers(1, 4)
)
def test_streamed_text_has_whole_characters_and_nothing_of_the_stop_string(text, stop, step):
    tokenizer = byte_tokenizer()
    ids, transcript = (
        tokenizer.encode(text),
        Transcript(tokenizer, tokenizer.encode("안녕" * 4), (), [stop]),
    )
    pieces = [
        transcript.add(ids[n : n + step], n + step >= len(ids)) for n in range(0, len(ids), step)
    ]
    assert "".join(pieces) == transcript.text == text.partition(stop)[0]


def test_a_stop_string_is_not_taken_for_the_vocabularys_spelling_of_a_byte():
    model = Model(*tiny_model(vocab_size=256), byte_tokenizer())
    assert _stops(model, ["»", "a"]) == (set(), ["»", "a"])
    assert _stops(Model(*tiny_model(), number_tokenizer()), ["</s>", 7])[0] == {2, 7}


def test_a_character_that_the_limit_cuts_spoils_no_other():
    model = tokenizers.Tokenizer(
        tokenizers.models.BPE({f"<0x{n:02X}>": n for n in range(256)}, [], byte_fallback=True)
    )
    model.decoder = tokenizers.decoders.ByteFallback()
    transcript = Transcript(JsonTokenizer(model.to_str().encode()), list("한".encode()), (), ())
    assert transcript.add(list("글자".encode())[:4], True) == "글\ufffd"


def test_a_template_is_told_that_there_are_no_tools():
    tokenizer = chat_tokenizer()
    tokenizer.companions["chat_template.jinja"] = b"{{ tools is none }}"
    assert chat.render(tokenizer, USER) == "True"


def test_a_template_that_writes_the_start_token_gets_no_second():
    model = Model(*tiny_model(), chat_tokenizer())
    assert model.tokenizer.encode("w9") == [1, 9]
    options = {"max_new_tokens": 3, "temperature": 0}
    by_ids = model.generate([[1, 3, 20, 21, 2, 4]], **options)
    assert model.generate(["w20 w21"], chat=True, **options) == by_ids
    assert model.generate([USER], **options)[0].log_probabilities == by_ids[0].log_probabilities


@pytest.mark.parametrize("scaling", [None, {"type": "dynamic", "factor": 8, "original_length": 8}])
def test_a_conversation_reads_only_what_is_new_unless_the_frequencies_change(scaling):
    model = Model(
        *tiny_model(tie_embeddings=False, position={"scaling": scaling}), chat_tokenizer()
    )
    options = {"max_new_tokens": 6, "temperature": 0}
    conversation, read = model.chat(**options), []
    for text in ["w20 " * 30, "w21 w22", "w23 " * 600, "w24"]:  # the third outgrows the cache
        asked = [*conversation.messages, {"role": "user", "content": text}]
        reply, fresh = conversation.send(text), model.generate([asked], **options)
        assert reply == fresh[0].text == conversation.messages[-1]["content"]
        assert conversation.last[0].log_probabilities == pytest.approx(
            fresh[0].log_probabilities, abs=1e-4
        )
        read.append(conversation.last.usage.prefill_tokens)
    assert read[-1] > 600 if scaling else read[-1] < 12


def test_a_reply_that_is_broken_off_stands():
    model = Model(*tiny_model(tie_embeddings=False), chat_tokenizer())
    conversation = model.chat("w30", temperature=0, max_new_tokens=9)
    stream = conversation.stream("w20")
    first = next(stream)
    conversation.stream("never started")
    assert [each["content"] for each in conversation.messages] == ["w30", "w20", first]
    asked = [*conversation.messages, {"role": "user", "content": "w21"}]
    assert (
        conversation.send("w21") == model.generate([asked], temperature=0, max_new_tokens=9)[0].text
    )


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'secret.txt' %}", "no loader"),
        ("{{ 'a' * 10000000000 }}", "too large"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "ran for",
        ),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 'a' | center(9999999999) }}", "too large"),
        ("{{ 'a'.rjust(9999999999) }}", "too large"),
        ("{{ '%9999999999s' % 'a' }}", "too large"),
        (
            "{{ range(99999) | map('string') | map('slice', 9999999) | map('max') | max }}",
            "ran for",
        ),
        (
            "{% set n = namespace(s='a') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}"
            "{% endfor %}",
            "took more than 16 MiB",
        ),
        ("{% if %}", "failed"),
    ],
)
def test_a_template_is_confined(template, cause, monkeypatch):
    monkeypatch.setattr(chat, "MAX_SECONDS", 0.2 if cause == "ran for" else 60)
    monkeypatch.setattr(chat, "MAX_BYTES", 16 << 20 if "MiB" in cause else 1 << 30)
    tokenizer = chat_tokenizer()
    tokenizer.companions["tokenizer_config.json"] = json.dumps({"chat_template": template}).encode()
    with pytest.raises(UserError, match=cause):
        chat.render(tokenizer, USER)
