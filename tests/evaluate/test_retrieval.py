import collections
import json
import re
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import llm
from llm.data.readers import File
from llm.data.vocabulary import train_tokenizer
from llm.evaluate import intervals, tasks
from llm.evaluate.haystack import Haystack, Puzzle
from llm.evaluate.suite import Suite
from llm.generate.scheduler import Usage
from llm.inference.generation import Generation, Generations, Job
from llm.inference.model import Model
from llm.model.config import ModelConfig
from tests.support import byte_tokenizer, chat_tokenizer, sentences, tiny_model, write_jsonl

CONFIG = ModelConfig(vocab_size=500)


def solve(text):
    """Reads a prompt as a person would, and shares no code with the tasks."""
    if found := re.search(r'value of the key "(.*?)"', text):
        return re.findall(f'"{found[1]}": "(.*?)"', text)
    if found := re.search(
        r"codes? for ([^?]*)\?", text[text.rindex("\nWhat") :] if "\nWhat" in text else ""
    ):
        return re.findall(f"code for (?:{found[1].replace(' and ', '|')}) is (.*?)\\.", text)
    if found := re.search(r"hold the value (\d+)", text):
        holders = [found[1]]
        for name, source in re.findall(r"Let (\w+) = (\w+)", text):
            holders += [name] * (source in holders)
        return holders[1:]
    if found := re.search(r"Which (\d+) words", text):
        counts = collections.Counter(re.findall(r"[a-z]+", text.split("\n")[1]))
        return [word for word, _ in counts.most_common(int(found[1]))]
    return re.findall(r"pass key is (\d+)", text)[:1]


def inputs(tokenizer, task, length, **settings):
    suite = Suite(tasks=task, lengths=length, **{"depths": 3, "samples": 2} | settings)
    return suite.trials(tokenizer, CONFIG)[-1].inputs()


@pytest.mark.parametrize("task", tasks.TASKS)
def test_prompts_have_their_exact_length_and_one_right_answer(task):
    tokenizer = byte_tokenizer()
    for length in (1500, 6001):
        for ids, puzzle in inputs(tokenizer, task, length):
            assert len(ids) == length
            assert sorted(solve(tokenizer.decode(ids))) == sorted(puzzle.answers)


def test_prompts_are_seeded():
    first, again, other = (inputs(byte_tokenizer(), "needle", 500, seed=n) for n in (0, 0, 1))
    assert first == again != other
    assert len({puzzle.answers[0] for _, puzzle in first}) == 6


@given(st.floats(0, 1), st.integers(40, 3000))
def test_a_needle_lies_within_a_sentence_of_its_depth(depth, length):
    tokenizer = byte_tokenizer()
    haystack = Haystack(tokenizer, tasks.noise(Random(0)), length, False)
    text = tokenizer.decode(haystack.prompt(Puzzle("Go.", [(depth, " #.")], " ?", "!", [])))
    assert 0 <= depth * (length - 10) - (text.index(" #") - 3) < 20
    assert text[text.index(" #") - 1] == "."


def test_a_subword_tokenizer_gets_the_ids_of_the_whole_text(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", sentences(80))
    tokenizer = train_tokenizer([File(corpus)], 330)
    for ids, _ in inputs(tokenizer, "needle", 400, haystack=corpus):
        text = tokenizer.decode(ids)
        assert "old sailor" in text
        assert ids[:300] == tokenizer.encode(text)[:300]


def test_the_chat_template_frames_a_prompt():
    ids, _ = inputs(chat_tokenizer(), "passkey", 100)[0]
    assert (len(ids), ids[:2], ids[-6:-4], ids.count(1)) == (100, [1, 3], [2, 4], 1)
    assert not {2, 3, 4} & set(inputs(chat_tokenizer(), "passkey", 100, chat=False)[0][0])


def test_questions_come_from_a_users_file(tmp_path):
    rows = [f"Where is box {n}?;room {n}7;Box {n} is in room {n}7." for n in range(6)]
    (path := tmp_path / "qa.csv").write_text("\r\n".join(["\ufeffQuestion;Answer;Context", *rows]))
    tokenizer = byte_tokenizer()
    for ids, puzzle in inputs(tokenizer, (), 700, qa=path):
        box = re.search(r"Where is box (\d)", text := tokenizer.decode(ids))[1]
        assert (len(ids), text.count(f"Box {box} is in")) == (700, 1)
        assert (puzzle.score(f"In Room {box}7."), puzzle.score("room 99")) == (1, 0)


def test_scores_by_depth_and_the_effective_length(monkeypatch):
    """The stand-in reads only the last 600 tokens."""
    model = Model(*tiny_model(vocab_size=256), byte_tokenizer())

    def finish(job):
        texts = (model.tokenizer.decode(each.ids[-600:]) for each in job._scheduler._prompts)
        results = Generations(Generation(" ".join(solve(text)), [], True, []) for text in texts)
        results.usage = Usage()
        return results

    monkeypatch.setattr(Job, "finish", finish)
    figures = llm.retrieval(model, ["passkey", "needle"], [1000, 500], depths=3, samples=2)
    assert [row["score"] for row in figures["results"][-1]["by_depth"]] == [0, 1, 1]
    assert [row["score"] for row in figures["by_length"]] == [1, pytest.approx(2 / 3)]
    assert figures["effective_length"] == 500
    json.dumps(figures)


@pytest.mark.parametrize("right", [0, 7, 20])
def test_the_interval_of_scores_is_wilsons(right):
    expected = binomtest(right, 20).proportion_ci(method="wilson")
    assert intervals.of_scores([1] * right + [0] * (20 - right)) == pytest.approx(
        expected, abs=1e-6
    )


def test_the_interval_of_a_series_covers_though_neighbours_are_alike():
    series = np.random.default_rng(0).normal(size=(400, 256)).repeat(8, 1)
    covered = [low < 0 < high for low, high in map(intervals.of_series, series)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tasks": "needel"}, "there is no task needel"),
        ({"lengths": 50}, "passkey: a prompt needs .* so a length of 50 is too short"),
        ({"tasks": "perplexity"}, "needs some text"),
        ({"tasks": "needle", "haystack": "absent.txt"}, "no such file"),
        ({"haystack": "a.txt"}, "a haystack is for tasks in prose"),
        ({"chat": True}, "no chat template"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(settings, cause):
    with pytest.raises(llm.UserError, match=cause):
        Suite.parse({"lengths": 500} | settings).trials(byte_tokenizer(), CONFIG)
