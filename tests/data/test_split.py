"""Held out means held out."""

import os
import random
import re

import pytest

from rlhf.data import load_data
from rlhf.flags import GenerativeFlags
from rlhf.messages import UserError
from tests import running, tiny
from tests.data.helpers import chat


@pytest.fixture
def load(saved):
    def run(rows, kind="answers", **flags):
        return load_data(
            GenerativeFlags(model_name_or_path=saved(), train_file=rows, **flags), kind
        )

    return run


def sides(data):
    """The first questions that are trained on, and those that are held out."""
    parts = (data.train_store, data.train), (data.eval_store, data.eval)
    return [[store[i].record.turns[0]["content"] for i in indices] for store, indices in parts]


LAYOUTS = {
    "prompts": lambda q, a: {"prompt": q},
    "answers": lambda q, a: {"messages": chat(q, a, "more", a)},
    "reward_pairs": lambda q, a: {"prompt": q, "chosen": f" {a}", "rejected": " no"},
    "rewarded": lambda q, a: {"prompt": q, "completion": f" {a}", "reward": len(a)},
}


@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_no_prompt_stands_on_both_sides(load, kind, seed):
    rng = random.Random(seed)
    spell = [str, str.upper, lambda text: text.replace(" ", "  ")]
    asked = [rng.choice(spell)(f"what is {rng.randrange(20)}?") for _ in range(150)]
    rows = [LAYOUTS[kind](question, tiny.words(rng, 2, 5)) for question in asked]
    data = load(rows, kind, seed=seed, validation_split_percentage=10)
    trained, held = ({re.sub(r"\D", "", text) for text in side} for side in sides(data))
    assert (len(trained), len(held), trained & held) == (18, 2, set())
    assert len(data.train) + len(data.eval) == 150
    assert {re.sub(r"\D", "", p.turns[0]["content"]) for p in data.eval_prompts[:2]} == held


def test_with_one_prompt_copies_of_a_row_stay_together(load):
    data = load([{"prompt": "Say:", "completion": f" {i % 10}"} for i in range(50)])
    answers = [
        {data.train_store[i].record.turns[1]["content"] for i in side}
        for side in (data.train, data.eval)
    ]
    assert list(map(len, answers)) == [8, 2]


@pytest.mark.parametrize("seed", range(4))
def test_a_prompt_that_most_rows_have_is_trained_on(load, seed):
    rows = [{"prompt": prompt, "completion": " a"} for prompt in ["Hi"] * 9 + ["Bye"]]
    assert sides(load(rows, seed=seed))[1] == ["Bye"]


def rows_of(*prompts):
    return [{"prompt": prompt, "completion": " a"} for prompt in prompts]


@pytest.mark.parametrize("pattern", ["", "*.jsonl", "**/*"])
def test_a_validation_file_among_the_training_files_is_not_trained_on(load, tmp_path, pattern):
    tiny.write(tmp_path / "a.jsonl", rows_of("a", "b"))
    tiny.write(tmp_path / "held.jsonl", rows_of("c"))
    data = load(tmp_path / pattern, validation_file=f"{tmp_path}/../{tmp_path.name}/held.jsonl")
    assert sides(data) == [["a", "b"], ["c"]]


def test_one_file_for_both_is_split(load, tmp_path):
    path = tiny.write(tmp_path / "a.jsonl", rows_of(*"abcde"))
    trained, held = sides(load(path, validation_file=path))
    assert sorted(trained + held) == list("abcde") and len(held) == 1


@pytest.mark.parametrize("flag", ["validation_file", "eval_prompts_file"])
@pytest.mark.parametrize("kind", LAYOUTS)
def test_training_rows_with_an_evaluated_prompt_are_left_out_and_counted(load, capsys, flag, kind):
    rows = [LAYOUTS[kind](q, "a" * (i + 1)) for i, q in enumerate(["a", "A ", "b", "c", "d"])]
    held = [LAYOUTS[kind](question, "other") for question in "ac"]
    data = load(rows, kind, validation_split_percentage=0, max_train_samples=9, **{flag: held})
    assert set(sides(data)[0]) == {"b", "d"}
    assert "left out of training: 3 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    "held", [{"text": "a"}, {"prompt": chat("a", "x", "y")}, {"messages": chat("a", "x", "y")}]
)
def test_an_evaluated_prompt_is_found_in_any_layout(load, held):
    rows = [{"messages": chat("a", "x", "y", "z")}, {"prompt": chat("a", "x", "y"), "answer": "z"}]
    rows = rows[: 1 if "text" in held else 2] + rows_of("a", "b")
    data = load(rows, eval_prompts_file=[held], validation_split_percentage=0)
    assert sides(data)[0] == ["b"]


def test_with_one_prompt_only_copies_are_left_out(load):
    rows = [{"prompt": "Say:", "completion": f" {i}"} for i in range(5)]
    assert load(rows, validation_file=rows[:2]).train.tolist() == [2, 3, 4]


def test_evaluating_on_every_training_row_is_refused(load):
    with pytest.raises(UserError, match="nothing is left.*--validation_split_percentage 0"):
        load(rows_of("a", "b"), "prompts", eval_prompts_file=rows_of("a", "b"))


def test_an_older_run_keeps_its_training_rows(load, monkeypatch):
    monkeypatch.setattr("rlhf.data.old_rules.resumed_record", lambda _: {"data_version": 3})
    assert len(load(rows_of("a", "b"), validation_file=rows_of("a")).train) == 2


def shuffled_without_a_seed():
    return random.Random(os.getpid()).sample(tiny.pairs(), 22)


@pytest.mark.parametrize("flag", ["train_file", "validation_file", "eval_prompts_file"])
def test_ranks_that_read_different_rows_are_refused(argv, tmp_path, flag):
    flags = {"train_file": tiny.write(tmp_path / "a.jsonl", rows_of(*"vwxyz"))}
    words = argv("sft", tmp_path / "out", **flags | {flag: f"{__file__}:shuffled_without_a_seed"})
    ranks = running.Ranks("sft", words, 2, tmp_path / "log")
    assert ranks.wait() == [1, 1] and "the ranks have read different rows" in ranks.output


def test_a_runs_output_inside_the_datas_folder_is_no_data(train, load, tmp_path):
    tiny.write(tmp_path / "data/a.jsonl", tiny.pairs())
    out = train("ppo", tmp_path / "data/out", data=tmp_path / "data", save_steps=3)
    assert load(tmp_path / "data").train_store.report.read == 22
    train("ppo", out, data=tmp_path / "data", resume=True, max_steps=4)
    assert load(tmp_path / "data/*/rollouts.jsonl").train_store.report.read == 16


def test_evaluation_prompts_among_the_training_files_are_not_trained_on(load, tmp_path):
    tiny.write(tmp_path / "a.jsonl", rows_of("a", "b"))
    prompts = tiny.write(tmp_path / "held.jsonl", rows_of("c"))
    data = load(tmp_path, eval_prompts_file=prompts, validation_split_percentage=0)
    assert sides(data) == [["a", "b"], []]


def test_pairs_with_no_prompt_column_are_split_by_their_question(load):
    answers = [("The cat", "The dog"), ("Yes", "No"), ("A red one", "A red film")]
    rows = [
        {"chosen": f"Is it {i}? {a}", "rejected": f"Is it {i}? {b}"}
        for i in range(10)
        for a, b in answers
    ]
    trained, held = ({text[6] for text in side} for side in sides(load(rows, "pairs")))
    assert (len(trained), len(held), trained & held) == (8, 2, set())


def test_a_few_greetings_do_not_hold_out_a_third_of_the_chats(load, monkeypatch):
    monkeypatch.setattr("rlhf.data.split.MOST_HELD_OUT", 8)
    rows = [{"messages": chat(["Hi", "Hello", "Hey"][i % 3], str(i))} for i in range(90)]
    assert len(load(rows).eval) == 8
