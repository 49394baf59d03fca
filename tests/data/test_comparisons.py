"""Rated answers as preference data, and pairs that have an answer in common."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from rlhf.data import load_data
from rlhf.flags import parse
from rlhf.messages import UserError
from tests import running, tiny
from tests.data.helpers import chat
from tests.run.test_distributed import assert_same_run

LAYOUTS = {
    "strings": lambda q, a: {"prompt": q, "response": a},
    "messages": lambda q, a: {"messages": chat("hello", "yes", q, a, system="be good")},
    "alpaca": lambda q, a: {"instruction": q, "input": "the dog", "output": a},
}
AS_PAIRS = {
    "strings": lambda q: {"prompt": q},
    "messages": lambda q: {"prompt": chat("hello", "yes", q, system="be good")},
    "alpaca": lambda q: {"instruction": q, "input": "the dog"},
}


def ratings(seed, prompts=6, most=5):
    """prompt → answer → rating"""
    rng = random.Random(seed)
    return {
        f"{tiny.words(rng, 1, 4)} {i}": {
            f" {j} {tiny.words(rng, 1, 6)}": rng.randint(0, 3) for j in range(rng.randint(1, most))
        }
        for i in range(prompts)
    }


def rated_rows(table, layout="strings"):
    return [
        LAYOUTS[layout](q, a) | {"reward": r}
        for q, rated in table.items()
        for a, r in rated.items()
    ]


def pair_rows(table, layout="strings"):
    return [
        AS_PAIRS[layout](q) | {"chosen": a, "rejected": b}
        for q, rated in table.items()
        for a, b in itertools.permutations(rated, 2)
        if rated[a] > rated[b]
    ]


@pytest.fixture
def load(argv, tmp_path):
    def data(rows, script="reward", **flags):
        flags = {"validation_split_percentage": 0} | flags
        words = argv(script, "out", data=tiny.write(tmp_path / "rows.jsonl", rows), **flags)
        args = parse(running.module_of(script).Args, words)
        return load_data(args, "reward_pairs" if script == "reward" else "pairs")

    return data


def pairs_in(data):
    examples = [data.train_store[i].example for i in data.train]
    return sorted([(s.ids, s.is_answer) for s in e.sequences] for e in examples)


@pytest.mark.parametrize("script", ["reward", "orpo", "dpo"])
@pytest.mark.parametrize("seed, layout", list(enumerate(LAYOUTS)))
def test_ratings_give_the_tokens_of_the_pairs_that_they_imply(load, capsys, script, seed, layout):
    table = ratings(seed)
    rows, pairs = rated_rows(table, layout), pair_rows(table, layout)
    random.Random(seed).shuffle(rows)
    assert pairs_in(load(rows, script)) == pairs_in(load(pairs, script))
    ties = sum(a == b for x in table.values() for a, b in itertools.combinations(x.values(), 2))
    alone = sum(len(rated) == 1 for rated in table.values())
    said = capsys.readouterr().out
    assert f"rated rows: read {len(rows)}, used {len(rows)}," in said and "unused" not in said
    assert f"row: {len(pairs)}; ties {ties}, prompts with only one answer {alone}" in said


def test_several_ratings_of_an_answer_are_averaged(load):
    scores = [(" good", 5), (" bad", 3), (" good", 0), (" good", "2,5")]
    rows = [{"prompt": "the cat", "response": a, "Stars": r} for a, r in scores]
    pair = {"prompt": "the cat", "chosen": " bad", "rejected": " good"}
    assert pairs_in(load(rows, reward_column="stars")) == pairs_in(load([pair]))


def test_rows_that_cannot_be_compared_are_counted_and_pairs_are_kept(load, capsys):
    rows = rated_rows({"a": {" good": 1, " bad": 0, " cat": "high"}}) + tiny.pairs(2)
    assert len(load(rows).train) == 3
    assert "1 skipped, first row 3 (" in (said := capsys.readouterr().out)
    assert "line 3): the reward is not a number" in said


def test_a_few_bad_rows_among_many_ties_are_counted_and_do_not_stop_the_run(load, capsys):
    rows = rated_rows({f"a {i}": {" good": 1, " bad": int(i > 0)} for i in range(9)})
    rows += [{"messages": [], "reward": 1}, {"prompt": "a 0", "response": "", "reward": 0}]
    assert len(load(rows).train) == 1
    assert "2 skipped, first row 19" in capsys.readouterr().out


def test_the_order_of_many_answers_loses_no_comparison(load):
    rows = rated_rows({"a": {f" {i}": i % 2 for i in range(10)}})
    rows = [row | {"label": bool(row["reward"])} for row in rows]  # false marks a bad answer
    assert len(load(rows).train) == 2 * 3 * 2


def test_samples_of_prompts_that_only_look_alike_are_not_compared(load):
    rows = rated_rows({"a": {" good": 3, " bad": 2}})
    rows += [row | {"variant": "2"} for row in rated_rows({"a": {" cat": 1, " dog": 0}})]
    assert len(load(rows).train) == 2


@pytest.mark.parametrize("source", ["ratings", "pairs", "validation file"])
def test_with_one_prompt_no_held_out_answer_is_trained_on(load, tmp_path, source):
    rows, flags = rated_rows({"a": {f" {i}": i for i in range(90)}}), {}
    if source == "pairs":  # a chain, in which every group has an answer of the next
        rows = [{"prompt": "a", "chosen": f" {i}", "rejected": f" {i + 1}"} for i in range(90)]
    if source == "validation file":
        flags["validation_file"] = tiny.write(tmp_path / "held.jsonl", rows[::5])
    data = load(rows, validation_split_percentage=None, **flags)
    trained = {tuple(ids) for pair in pairs_in(data) for ids, _ in pair}
    held = {tuple(s.ids) for example in data.held_out() for s in example.sequences}
    assert len(trained) > 60 and len(held) > 9 and not trained & held


def test_ratings_that_compare_nothing_are_refused(load):
    with pytest.raises(UserError, match="no prompt with two answers.*ties 1, .* one answer 1"):
        load(rated_rows({"a": {" good": 1, " bad": 1}, "the": {" cat": 0}}))
    with pytest.raises(UserError, match="(?s)no row that.*reward is not a number"):
        load(rated_rows({"a": {" good": "high", " bad": "low"}}))
    with pytest.raises(UserError, match="--reward_column"):
        load([{"prompt": "a", "response": " good", "helpfulness": 1}])


def test_very_many_answers_to_a_prompt_give_a_linear_number_of_pairs(load):
    data = load(rated_rows({"a": {f" {i}": i for i in range(90)}}))
    assert len(data.train) == 10 * 36
    data.group_pairs()
    assert [len(e.sequences) for step in (1, 2, 3) for e in data.examples(step)] == [9] * 10


def test_a_held_out_prompt_is_in_no_training_pair(load, tmp_path):
    table = {q: {" good": 1, " bad": 0} for q in ("a", "the", "cat")}
    held = tiny.write(tmp_path / "held.jsonl", rated_rows({"the": {" dog": 2, " sat": 1}}))
    data = load(rated_rows(table), validation_file=held, validation_split_percentage=None)
    assert len(data.eval) == 1 and len(data.train) == 2


@pytest.mark.parametrize("seed", range(10))
def test_groups_hold_every_pair_once_and_each_answer_once(load, seed):
    rng = random.Random(seed)
    rows = pair_rows(ratings(seed, most=14))
    data = load(rng.choices(rows, k=len(rows) // rng.randint(1, 4)), batch_size=999)
    want = sorted([ids for ids, _ in pair] for pair in pairs_in(data))
    data.group_pairs()
    examples = data.examples(1)
    got = [[e.sequences[i].ids for i in pair] for e in examples for pair in e.comparisons]
    assert sorted(got) == want and len(examples) < len(want)
    assert all(len({tuple(s.ids) for s in e.sequences}) == len(e.sequences) <= 9 for e in examples)


def test_pairs_with_no_answer_in_common_or_of_an_older_run_stay_apart(load, monkeypatch):
    separate = [row | {"prompt": "a"} for row in tiny.pairs()]
    for rows, record in ((separate, {}), (pair_rows(ratings(0)), {"data_version": 3})):
        monkeypatch.setattr("rlhf.data.old_rules.resumed_record", lambda _, x=record: x)
        data = load(rows)
        data.group_pairs()
        assert data.train.tolist() == list(range(len(rows)))


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_the_grouped_loss_is_that_of_each_pair_in_transformers(train, saved, tmp_path, family):
    table, start = ratings(1), saved(family, ("score",))
    flags = {"data": tiny.write(tmp_path / "rated.jsonl", rated_rows(table)), "model": start}
    flags |= {"batch_size": 99, "validation_split_percentage": 0, "reward_input": "text"}
    folder = train("reward", **flags)
    net = hf.AutoModelForSequenceClassification.from_pretrained(start)
    tokenizer, margins = hf.AutoTokenizer.from_pretrained(start), []
    for row in pair_rows(table):
        ids = [tokenizer.encode(row["prompt"] + row[side]) for side in ("chosen", "rejected")]
        r_w, r_l = (net(torch.tensor([x])).logits[0, 0] for x in ids)
        margins.append(r_w - r_l)
    loss = -F.logsigmoid(torch.stack(margins)).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in net.parameters() if p.grad is not None])
    first = running.steps(folder)[0]
    assert (first["loss"], first["grad_norm"]) == pytest.approx(
        (loss.item(), norm.item()), rel=1e-3
    )
    if family == "gpt2":
        assert_same_run(train("reward", ranks=2, micro_batch_tokens=20, **flags), folder)


def test_the_accuracy_of_the_longer_answer_is_logged(train, tmp_path):
    sides = [(" cat cat", " dog"), (" cat cat cat", " dog"), (" cat", " dog dog"), (" cat", " dog")]
    rows = [{"prompt": "zzz", "chosen": a, "rejected": b} for a, b in sides]
    folder = train("reward", validation_file=tiny.write(tmp_path / "held.jsonl", rows))
    assert running.read_log(folder)[-1]["eval/length_accuracy"] == 2.5 / 4
