import json
import math
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from llm.data import chat, templates, trees, turns
from llm.data.answers import final_number
from llm.data.dialogues import Dialogues
from llm.data.readers import File
from llm.data.selection import Selection
from llm.data.store import open_store
from llm.data.tokenizer import JsonTokenizer
from llm.errors import UserError
from tests.support import TEMPLATE, byte_tokenizer, chat_tokenizer, number_tokenizer, write_rows

USER, REPLY = {"role": "user", "content": "w7 w8"}, {"role": "assistant", "content": "w9"}
PROMPT = [1, 3, 7, 8, 2, 4]


@pytest.fixture
def select(tmp_path_factory):
    def select(rows, kind="replies", length=32, tokenizer=None, share=(0, 1), **settings):
        if isinstance(rows, list):
            rows = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)
        wanted = Dialogues(kind, length, **settings)
        store = open_store([File(rows, columns=wanted)], tokenizer or chat_tokenizer())
        return Selection(store, wanted, "train", *share)

    return select


def with_template(template):
    tokenizer = chat_tokenizer()
    tokenizer.companions["chat_template.jinja"] = template.encode()
    return tokenizer


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, REPLY], "prompt": "w30"},
        {"Messages": [{"Role": "User", "Content": [{"type": "text", "text": "w7 w8"}]}, REPLY]},
        {"conversations": [{"from": "human", "value": "w7 w8"}, {"from": "gpt", "value": "w9"}]},
        {"prompt": "w7 w8", "completion": "w9"},
        {"prompt": [USER], "completion": [REPLY]},
        {"instruction": "w7", "input": "w8", "output": "w9"},
        {"instruction": "w7 w8", "input": None, "output": "w9"},
        {"instruction": "w7", "context": "w8", "response": "w9"},
        {"question": "w7 w8", "answer": "w9", "system": math.nan, "input": math.nan},
        {"instruction": "w7", "question": "w8", "output": "w9", "prompt": "w7 w8 w9"},
        {"problem": "w7 w8", "solution": "w9", "answer": "w10"},
    ],
)
def test_every_shape_gives_one_start_token_and_trains_the_reply(select, row):
    assert select([row]).parts(0) == [[*PROMPT, 9, 2], [0] * 6 + [1, 1]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "w7 w8", "chosen": "w9", "rejected": "w10 w11"},
        {"prompt": [USER], "chosen": [REPLY], "rejected": [REPLY | {"content": "w10 w11"}]},
        {
            "prompt": "w7 w8",
            "chosen": [USER, REPLY],
            "rejected": [USER, REPLY | {"content": "w10 w11"}],
        },
        {"conversations": [USER], "chosen": REPLY, "rejected": {"from": "gpt", "value": "w10 w11"}},
    ],
)
def test_pairs_and_prompts_have_one_start_token(select, row):
    assert select([row], "pairs").parts(0) == [PROMPT, [9, 2], [10, 11, 2]]
    prompt = trees.prompt_rows(select([row], "prompts", whole_records=True)).read(0)
    assert (prompt.ids, prompt.turns, prompt.record) == (PROMPT, [USER], row)


def test_files_as_people_save_them(select, tmp_path):
    expected = select([{"prompt": "w7 w8", "completion": "w9"}]).digest
    contents = {
        "a.csv": "\ufeffPrompt;Completion\r\n\r\nw7 w8;w9\r\n",
        "a.tsv": "PROMPT\tcompletion\nw7 w8\tw9\n\n",
        "a.json": json.dumps([{"messages": [USER, REPLY]}], indent=2),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content.encode())
    table = pa.Table.from_pylist([{"messages": [USER | {"weight": None}, REPLY | {"weight": 1}]}])
    pq.write_table(table, tmp_path / "a.parquet")
    assert {select(path).digest for path in tmp_path.glob("a.*")} == {expected}


def test_each_reply_of_a_conversation_is_trained(select):
    talk = [{"role": "system", "content": "w6"}, USER, REPLY, USER, REPLY]
    ids = [1, 5, 6, 2, *PROMPT[1:], 9, 2, *PROMPT[1:], 9, 2]
    assert select([{"messages": talk}]).parts(0) == [ids, [0] * 9 + [1, 1] + [0] * 5 + [1, 1]]
    last_only = [
        {"prompt": talk[:-1], "completion": [REPLY]},
        {"messages": [USER, REPLY | {"weight": 0}, USER, REPLY], "system": "w6"},
        {"instruction": "w7 w8", "output": "w9", "history": [["w7 w8", "w9"]]},
    ]
    found = select(last_only, system="w6")
    assert [found.parts(n) for n in range(3)] == [[ids, [0] * 16 + [1, 1]]] * 3


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_reply(select):
    thinks = "{{ 'w20 ' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    tokenizer = with_template(TEMPLATE.replace("{{ m.content }}", thinks))
    found = select([{"messages": [USER, REPLY] * 2}], tokenizer=tokenizer)
    assert [found.parts(n) for n in range(len(found))] == [
        [[*PROMPT, 20, 9, 2], [0] * 6 + [1] * 3],
        [[*PROMPT, 9, 2, *PROMPT[1:], 20, 9, 2], [0] * 13 + [1] * 3],
    ]


def test_padding_is_not_found_by_its_id(select):
    tokenizer = JsonTokenizer(number_tokenizer().content, "w0")  # also what fills a row
    row = trees.conversation_rows(
        select([{"prompt": "w5 ", "completion": "w7 w8"}], tokenizer=tokenizer), 5
    )
    batch = row.read(0)
    assert (batch.targets.tolist(), batch.weights.tolist()) == ([7, 8, 0, 0, 0], [1, 1, 1, 0, 0])


def test_a_token_that_spans_the_join_is_trained(select):
    vocabulary = {token: n for n, token in enumerate(["Answer:", " ", " yes", " no", "</s>"])}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, " "))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_next")
    tokenizer = JsonTokenizer(model.to_str().encode(), "</s>")
    row = {"prompt": "Answer: ", "completion": "yes", "chosen": "yes", "rejected": "no"}
    assert select([row], tokenizer=tokenizer).parts(0) == [[0, 2, 4], [0, 1, 1]]
    assert select([row], "pairs", tokenizer=tokenizer).parts(0) == [[0], [2, 4], [3, 4]]


def test_rows_that_cannot_be_used_are_counted(select):
    long = {"prompt": "w7 " * 20, "completion": "w9"}
    rows = [long, {"prompt": "w7", "completion": " "}, {"prompt": "w7", "completion": "w9 " * 20}]
    found = select(rows, length=16)
    assert found.census == {"whole": 0, "cut": 1, "empty": 1, "too_long": 1, "identical": 0}
    assert found.parts(0)[0] == [1, 3, 7, 2, 4] + [9] * 11  # with no end token
    with pytest.raises(UserError, match=r"no example to use: 2 too long; raise train\.seq_len"):
        select([long, long], length=16).report()
    replies = [("w9", "w8"), ("w9", "w9"), ("", "w9"), ("w9", "w8 " * 20)]
    pairs = select([{"prompt": "w7", "chosen": a, "rejected": b} for a, b in replies], "pairs", 16)
    assert pairs.census == {"whole": 1, "cut": 0, "empty": 1, "too_long": 1, "identical": 1}


@pytest.mark.parametrize(
    ("kind", "row", "cause"),
    [
        ("replies", {"text": "w7"}, "no value for .* 'prompt'"),
        ("replies", {"prompt": "w7", "completion": None}, "no value for 'completion'"),
        ("replies", {"prompt": True, "completion": "w7"}, "'prompt' must be a string"),
        ("replies", {"messages": "w7"}, "must be a list of messages"),
        ("replies", {"messages": ["w7"]}, "a message is"),
        ("replies", {"messages": [{"role": "robot", "content": "w7"}]}, "the role 'robot'"),
        ("replies", {"messages": [{"role": "user"}]}, "'content' must be a string"),
        ("replies", {"messages": [USER | {"role": "tool"}, USER, REPLY]}, None),
        ("replies", {"prompt": "w7", "completion": str([REPLY])}, "must be a list of messages"),
        ("replies", {"messages": [USER, REPLY | {"tool_calls": [{}]}]}, "leaves out part"),
        ("pairs", {"chosen": "w7", "rejected": "w8"}, "no value for .* 'prompt'"),
        ("pairs", {"chosen": [USER, REPLY], "rejected": [USER, USER, REPLY]}, "only in their last"),
        ("pairs", {"chosen": [USER], "rejected": [USER]}, "must end with the assistant's"),
        ("prompts", {"prompt": "w7"}, "no value for 'answer'"),
        ("prompts", {"prompt": "w7", "answer": r"2\pi"}, "'answer' is no number"),
    ],
)
def test_a_malformed_row_names_its_line(select, kind, row, cause):
    good = {"prompt": "w7", "answer": "3", "chosen": "w8", "rejected": "w9"}
    tokenizer = with_template(
        "{{ raise_exception('no') if messages[0].role == 'tool' }}" + TEMPLATE
    )
    with pytest.raises(UserError, match=rf"rows\.jsonl:2: .*{cause or 'template failed: no'}"):
        select([good, row], kind, tokenizer=tokenizer, answers=(("answer", True),))


def test_held_out_prompts_are_the_same_for_every_kind(select):
    rows = [
        {"prompt": f"w{n}", "completion": reply, "chosen": reply, "rejected": "w6"}
        for n in range(7, 47)
        for reply in ("w8", "w9")
    ]

    def prompts(kind, *share):
        found = select(rows, kind, share=share)
        return {found.parts(n)[0][2] for n in range(len(found))}

    held = prompts("replies", 0, 0.3)
    assert held == prompts("pairs", 0, 0.3) == prompts("prompts", 0, 0.3) and 5 < len(held) < 20
    assert prompts("pairs", 0.3, 1) == set(range(7, 47)) - held


def test_another_template_rebuilds_the_store(select, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": [USER, REPLY]}])
    other = with_template(TEMPLATE.replace("w3", "w13"))
    assert (select(path).parts(0)[0][1], select(path, tokenizer=other).parts(0)[0][1]) == (3, 13)


def test_a_base_model_gets_a_template_whose_replies_stop(tmp_path):
    model = tokenizers.Tokenizer.from_str(byte_tokenizer().content.decode())
    model.add_special_tokens(["</s>", "<end>"])
    tokenizer = JsonTokenizer(model.to_str().encode())
    templates.give_template(tokenizer, None)
    expected = "### User\nw7 w8\n\n### Assistant\nw9</s>\n\n### Assistant\n"
    assert chat.render(tokenizer, [USER, REPLY]) == expected
    (file := tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<end> {% endfor %}"
    )
    templates.give_template(tokenizer, str(file))
    templates.stop_at_end_of_turn(tokenizer)
    assert tokenizer.stop_ids == [257, 256]
    ids, start, end, _ = turns.Speller(tokenizer).reply([USER, REPLY])
    assert ids[start:end] == [*tokenizer.encode("w9"), 257]
    file.write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    with pytest.raises(UserError, match="no token of this model"):
        templates.give_template(tokenizer, str(file))


def test_a_system_message_that_is_written_only_into_an_open_question(select):
    late = "{{ messages[0].content if loop.last and m.role == 'user' }} {{ m.content }}"
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    tokenizer = with_template(template.replace("{{ m.content }}", late))
    found = select([{"messages": [USER, REPLY]}], tokenizer=tokenizer, system="w6")
    assert found.parts(0) == [[1, 3, 6, 7, 8, 2, 4, 9, 2], [0] * 7 + [1, 1]]


def test_tool_calls_and_transcripts(select):
    calls = "{% for c in m.tool_calls %}{{ c.function.arguments.x }} {{ tools[0] }}{% endfor %}"
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"x": "w20"}'}}]}
    tokenizer = with_template(TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls))
    found = select([{"messages": [USER, call], "tools": '["w21"]'}], tokenizer=tokenizer)
    assert found.parts(0)[0] == [*PROMPT, 20, 21, 2]
    start = "\n\nHuman: w7 w8\n\nAssistant: w9\n\nHuman: w7 w8\n\nAssistant: "
    pair = select([{"chosen": start + "w10", "rejected": start + "w11"}], "pairs").parts(0)
    assert pair == [[*PROMPT, 9, 2, *PROMPT[1:]], [10, 2], [11, 2]]


@given(st.lists(st.integers(1, 50), max_size=200))
def test_packing_keeps_every_example_whole_and_wastes_little(sizes):
    rows = trees.pack(sizes, 50, range(len(sizes)))
    assert sorted(n for row in rows for n in row) == list(range(len(sizes)))
    filled = sorted(sum(np.take(sizes, row)) for row in rows)
    assert max(filled, default=0) <= 50 and (len(rows) < 2 or filled[0] + filled[1] > 50)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7.\n#### 1,250", 1250),
        ("#### -10\nthat is, 3 less", -10),
        (r"so \boxed{2.50} of 9", 2.5),
        ("It costs -$18.", -18),
        ("10-3", 3),
        ("1,2,3", 3),
        ("about 3/4", 0.75),
        ("about .5", 0.5),
        ("12.", 12),
        ("#### Step 3\n#### 4. Add\nThe answer is 72", 72),
        (r"\boxed{\frac{1}{2}} of 8", 0.5),
        (r"\boxed{\$1{,}000}", 1000),
        ("25e-02", 0.25),
        ("1/0", None),
        ("9" * 5000, None),
        ("none", None),
    ],
    ids=lambda x: str(x)[:20],
)
def test_final_numbers(text, number):
    assert final_number(text) == (number and Fraction(number))
