"""No part of a row is dropped or changed in silence, and large inputs cost what they must."""

import gzip
import json
import random
import tracemalloc

import pytest

from rlhf.data import formats, load_data, tokens
from rlhf.data.templates import Template
from rlhf.flags import GenerativeFlags
from rlhf.messages import UserError
from tests import running, tiny
from tests.data.helpers import chat, encoder, like, record
from tests.data.test_formats import read

STORY = [{"Body": "Mira has 9 plums.", "Question": "How many?", "Answer": 9, "level": 1}]


def checker(completions, answer, level, **others):
    return [0] * len(completions)


@pytest.fixture
def load(saved):
    def run(rows, kind="answers", **flags):
        flags |= {"model_name_or_path": saved(), "validation_split_percentage": 0}
        return load_data(GenerativeFlags(train_file=rows, **flags), kind)

    return run


def test_only_a_column_that_a_reward_names_counts_as_used(load, saved, tmp_path, capsys):
    load(STORY, "prompts", reward_fn=checker)
    [line] = [line for line in capsys.readouterr().out.splitlines() if "unused" in line]
    assert "the column Body" in line
    words = ["--model_name", saved(), "--prompts_file", tiny.write(tmp_path / "a.jsonl", STORY)]
    running.call("sample", [*words, "--max_new_tokens", 1, "--reward_fn", f"{__file__}:checker"])
    [line] = [line for line in capsys.readouterr().err.splitlines() if "unused" in line]
    assert "the column Body" in line


@pytest.mark.parametrize("cell", ["['Lima' 'City of Lima']", "['Lima'\n \"it's\"]", "['Lima' '']"])
def test_a_list_that_numpy_printed_is_not_joined(load, cell):
    with pytest.raises(UserError, match="answers.0.*lacks commas"):
        load([{"question": "Where?", "answers": cell}], rename_columns=["answers.0=completion"])


def test_a_list_that_python_printed_may_hold_quotes(load):
    row = {"question": "Where?", "answers": str(["Lima", "a' 'b", '" "', "\\"])}
    data = load([row], rename_columns=["answers.1=completion"])
    assert data.train_store[0].record.turns[1]["content"] == "a' 'b"


@pytest.mark.parametrize(
    "renames, message",
    [
        ("body=prompt,ask=prompt", "body and ask the one name prompt"),
        ("body=prompt,deep.text=prompt", "body and deep.text the one name"),
        ("ask=prompt,ask=completion", "gives ask two names"),
        ("asc=prompt", "names asc, which no row has"),
        ("depe.text=prompt", "names depe.text, which no row has"),
        ("deep.txet=prompt", "names deep.txet, which no row has"),
    ],
)
def test_a_rename_that_would_lose_a_column_or_finds_none_is_refused(load, renames, message):
    row = {"body": "a", "ask": "b", "deep": {"text": "c"}, "prompt": "d", "completion": "e"}
    with pytest.raises(UserError, match=message):
        load([row], rename_columns=renames)


def test_two_names_for_one_column_may_serve_different_rows(load, capsys):
    rows = [{"a": "x", "b": None}, {"a": None, "b": "y"}, {"a": "z", "prompt": "lost"}]
    data = load(rows, "prompts", rename_columns="a=prompt,b=prompt")
    assert [data.train_store[i].record.turns[0]["content"] for i in range(3)] == list("xyz")
    assert "the column prompt, as --rename_columns puts a" in capsys.readouterr().out


def test_a_run_stops_if_most_rows_cannot_be_used(load):
    good = [{"prompt": "a", "completion": "b"}]
    rows = good + [{"prompt": "a", "reply": "b"}] * 2
    with pytest.raises(UserError, match="2 of the 3 rows .* answer is missing.*max_skipped"):
        load(rows)
    assert len(load(rows, max_skipped_percentage=100).train) == 1
    assert len(load(good + [good[0] | {"label": False}] * 9).train) == 1  # as their author asks


def test_a_cell_nested_too_deeply_gets_a_message(load):
    for column in ("messages", "tools", "chat_template_kwargs"):
        with pytest.raises(UserError, match="row 1: a cell: .*nested over 64"):
            load([{"messages": chat("a", "b"), column: '{"a":' * 600 + "1" + "}" * 600}])


@pytest.mark.parametrize(
    "before, after", [("", ""), ('"about": {"a": [1]}, ', ', "n": [{"a": 1}]')]
)
@pytest.mark.parametrize("indent", [None, 1])
def test_the_limit_is_on_each_row_of_a_wrapped_array(tmp_path, monkeypatch, before, after, indent):
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", 200)
    rows = [{"text": f"row {i}"} for i in range(100)]
    text = f'{{{before}"data": {json.dumps(rows, indent=indent)}{after}}}\n'
    (tmp_path / "a.json").write_text(text * 2, encoding="utf-8")
    assert read(tmp_path / "a.json") == rows * 2


@pytest.mark.parametrize("name, start", [("a.jsonl", '{"text": "'), ("a.csv", ""), ("a.txt", "")])
def test_an_endless_line_is_refused_before_it_is_read(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", 2**16)
    monkeypatch.setattr(formats, "MAX_JSON_CHARACTERS", 2**16)
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(start.encode() + b"x" * 2**26, 1))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="is over 65,536|a row is over"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def long_chat(exchanges, seed=0):
    rng = random.Random(seed)
    turns = chat(*(tiny.words(rng, 1, 4) for _ in range(2 * exchanges)), system="Be brief.")
    return record({"messages": [t | {"train": rng.random() < 0.8} for t in turns]})


TEMPLATES = "plain channels next_role_ends system_on_last thinks_and_calls takes_parts alternates"


@pytest.mark.parametrize("name", [*TEMPLATES.split(), "hh", "vicuna", "zephyr", "alpaca"])
def test_a_long_conversation_gets_the_tokens_of_one_rendered_turn_by_turn(monkeypatch, name):
    own = like(name, max_length=10**5) if name in TEMPLATES.split() else encoder(name, None, 10**5)
    for seed in range(3):
        quick = own.answers(long_chat(15, seed))[0].example.sequences
        with monkeypatch.context() as patch:
            patch.setattr(tokens, "FEW_ANSWERS", 10**9)
            assert quick == own.answers(long_chat(15, seed))[0].example.sequences


@pytest.mark.parametrize(
    "name, kind", [("plain", "answers"), ("system_on_last", "answers"), ("plain", "prompts")]
)
def test_the_work_on_a_conversation_grows_no_faster_than_its_turns(monkeypatch, name, kind):
    own, apply, rendered = like(name, max_length=10**6), Template.apply, []
    monkeypatch.setattr(tokens, "MOST_SEQUENCES", 16)
    monkeypatch.setattr(tokens, "MOST_TOKENS", 1000)
    monkeypatch.setattr(Template, "apply", lambda *a: rendered.append(len(a[1])) or apply(*a))
    totals = []
    for exchanges in (50, 200):
        rendered.clear()
        item = getattr(own, kind)(long_chat(exchanges))[0]
        totals.append(sum(rendered))
    assert totals[1] < 6 * totals[0]
    assert bool(item.was_cut or item.notes) == ((name, kind) != ("plain", "answers"))


def test_what_lies_beside_a_renamed_path_is_named(load, capsys):
    row = {"question": {"stem": "Which?", "choices": ["a", "b"], "hint": ""}}
    load([row], "prompts", rename_columns="question.stem=prompt")
    [line] = [line for line in capsys.readouterr().out.splitlines() if "unused" in line]
    assert "question.choices" in line
