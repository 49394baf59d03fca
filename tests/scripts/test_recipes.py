"""Recipes, demos, old command lines and examples, with tiny models in place of theirs."""

import math
import re
import tomllib

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from examples import gsm8k_reward
from recipes import arithmetic
from tests import running, tiny

RECIPES = sorted((running.ROOT / "recipes").glob("*.toml"))
DEMOS = sorted((running.ROOT / "rlhf/demo").glob("*.toml"))
SHAREGPT = [
    {
        "conversations": [
            {"from": "human", "value": row["prompt"]},
            {"from": "gpt", "value": row["chosen"]},
        ]
    }
    for row in tiny.pairs(8)
]


@pytest.mark.parametrize("path", RECIPES + DEMOS, ids=lambda path: path.stem)
def test_a_recipe_needs_only_model_data_and_duration_changed(saved, tmp_path, path):
    recipe = tomllib.loads(path.read_text(encoding="utf-8"))
    words = [
        "--config",
        path,
        "--model_name",
        saved(),
        "--max_steps",
        1,
        "--output_dir",
        tmp_path / "out",
    ]
    if "arithmetic.py" in recipe.get("train_file", ""):  # it makes its own rows
        words += ["--max_new_tokens", 2, "--num_eval_prompts", 4]
        words += ["--drop_tied_groups", False] * ("grpo" in path.stem)  # a random model's all tie
    elif path in RECIPES:
        words += ["--train_file", tiny.write(tmp_path / "rows.jsonl", tiny.pairs(8))]
    if "reward_model_name_or_path" in recipe:
        labels = ("NEGATIVE", "POSITIVE") if "reward_label" in recipe else ("score",)
        words += ["--reward_model_name_or_path", saved("bert", labels)]
    elif path.stem == "ppo_starter":  # settings alone, for any task
        words += ["--reward_fn", running.REWARD_FN, "--max_new_tokens", 4]
    if "eval_prompts_file" in recipe:
        words += [
            "--eval_prompts_file",
            tiny.write(tmp_path / "p.jsonl", [{"instruction": "a", "input": "b"}]),
        ]
    running.call(path.stem.split("_")[0], words)
    last = running.read_log(tmp_path / "out")[-1]
    assert math.isfinite(running.steps(tmp_path / "out")[0]["loss"])
    assert any("eval/reward@" in name or name == "eval/reward" for name in last) == (
        "reward_model_name_or_path" in recipe or "reward_fn" in recipe or path.stem == "ppo_starter"
    )
    assert (
        not path.stem.startswith("ilql_hh")
        or {"eval/reward@beta=1", "eval/reward@beta=4"} <= last.keys()
    )


def test_the_film_reviews_are_short_and_paired_by_their_label(tmp_path):
    pytest.importorskip("datasets")
    from recipes import film_reviews

    rows = [{"text": f"{i % 2} is my vote", "label": i % 2} for i in range(7)]
    tiny.write(tmp_path / "train.jsonl", [*rows, {"text": "long " * 17, "label": 1}])
    assert sorted(r["completion"][1] for r in film_reviews.sentences(str(tmp_path))) == [*"0000111"]
    pairs = film_reviews.pairs(str(tmp_path))
    assert [(p["chosen"], p["rejected"]) for p in pairs] == [(" 1 is my vote", " 0 is my vote")] * 3


def test_the_film_judge_gives_the_probability_of_a_kind_review(saved, monkeypatch):
    pytest.importorskip("datasets")
    from recipes import film_reviews

    folder, reviews = saved("bert", ("NEGATIVE", "POSITIVE")), ["fine", "a dull film"]
    monkeypatch.setattr(film_reviews, "JUDGE", str(folder))
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    encode = AutoTokenizer.from_pretrained(folder)
    logits = [model(**encode(text, return_tensors="pt")).logits[0] for text in reviews]
    want = [x.softmax(0)[1].item() for x in logits]
    assert film_reviews.judge(["ignored"] * 2, reviews) == pytest.approx(want, abs=1e-5)


def test_recipes_prepare_their_prompts(train, tmp_path):
    pytest.importorskip("datasets")
    from recipes import imdb_prompts

    tiny.write(
        tmp_path / "imdb/test.jsonl",
        [{"text": f"{i} " + "x" * 2000, "label": i % 2} for i in range(600)],
    )
    rows = imdb_prompts.negative_reviews(str(tmp_path / "imdb"))
    assert len(rows) == 256 and rows[1]["input"] == "2 " + "x" * 1022
    (tmp_path / "p.py").write_text(f"def rows():\n    return {rows[:2]}", encoding="utf-8")
    folder = train(
        "sft",
        template_name="alpaca",
        max_length=2048,
        max_prompt_length=1500,
        eval_prompts_file=f"{tmp_path}/p.py:rows",
    )
    assert (
        "a positive review.\n\n### Input:\n0 xx" in running.read_log(folder, "samples")[0]["prompt"]
    )


def test_reward_over_the_rows_own_answer(train):
    flags = {
        "reward_fn": running.REWARD_FN,
        "reward_over_reference": True,
        "validation_split_percentage": 0,
    }
    sample = running.read_log(train("ilql", **flags), "samples")[0]
    own, chosen = tiny.reward([], [sample["completion"], tiny.pairs()[0]["chosen"]])
    assert sample["reward"] == pytest.approx(own - chosen)


def test_old_command_lines(saved, tmp_path, capsys):
    tiny.write(tmp_path / "chats/a.jsonl", SHAREGPT)
    running.call(
        "ppo",
        f"""--model_type bloom --model_name_or_path {saved("bloom")} --torch_dtype bfloat16
        --reward_model_name_or_path {saved("bloom", ("score",))} --device_map auto
        --train_file_dir {tmp_path}/chats --validation_file_dir {tmp_path}/chats
        --template_name vicuna
        --batch_size 8 --max_source_length 256 --max_target_length 256 --max_train_samples 1000
        --use_peft True --lora_rank 8 --do_train --max_steps 2 --save_steps 50 --early_stopping True
        --target_kl 0.1 --reward_baseline 0.0 --output_dir {tmp_path}/ppo""".split(),
    )
    assert (
        len(running.steps(tmp_path / "ppo")) == 2
        and "--device_map is accepted" in capsys.readouterr().err
    )
    pytest.importorskip("tensorboard")
    tiny.write(tmp_path / "pairs/train.jsonl", tiny.pairs())
    running.call(
        "orpo",
        f"""--model_name {saved()} --data_name {tmp_path}/pairs --optim adamw_torch
        --log_with tensorboard --per_device_train_batch_size 4 --gradient_accumulation_steps 2
        --num_train_epochs 1 --beta 0.25 --output_dir {tmp_path}/orpo""".split(),
    )
    assert len(running.steps(tmp_path / "orpo")) == 3  # 20 rows in steps of 8


def test_the_gsm8k_reward(train, tmp_path):
    said = ["so 3 and #### 1,200\n5", "it is 1200.", "#### 12", "no idea"]
    assert gsm8k_reward.correct([], said, answer=["9 + 1\n#### 1,200"] * 4) == [1, 1, 0, 0]
    data = tiny.write(
        tmp_path / "a.jsonl",
        [{"question": f"{i}?", "answer": f"#### {i}", "id": i} for i in range(9)],
    )
    folder = train("ppo", data=data, reward_fn=f"{gsm8k_reward.__file__}:correct", max_steps=1)
    assert 0 <= running.steps(folder)[0]["env/reward_mean"] <= 1


def test_dpo_starts_at_ln_2_and_learns(train):
    rows = running.steps(train("dpo", max_steps=15, nll_weight=0))
    assert rows[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) and rows[-1]["loss"] < 0.6


def test_dpo_adds_the_chosen_answers_loss_as_sft_takes_it(train, tmp_path):
    flags = {"data": tiny.write(tmp_path / "one.jsonl", tiny.pairs()[:1]), "batch_size": 1}
    flags |= {"max_steps": 1, "validation_split_percentage": 0}
    [sft], [dpo] = (running.steps(train(script, **flags)) for script in ("sft", "dpo"))
    assert dpo["loss"] == pytest.approx(math.log(2) + sft["loss"], abs=1e-5)


def test_grpo_learns(train):
    rows = running.steps(
        train("grpo", max_steps=25, batch_size=8, mini_batch_size=16, learning_rate=0.005)
    )
    assert rows[-1]["env/reward_mean"] > rows[0]["env/reward_mean"] + 1


@pytest.mark.parametrize("level", ["", "small_"])
def test_the_arithmetic_is_right_and_held_out_problems_are_new(level):
    def calculation(row):
        numbers = map(int, re.findall(r"\d+", row["prompt"][0]["content"]))
        return {"sum": "+", "product": "*"}.get(row["kind"], "-").join(
            map(str, sorted(numbers)[::-1])
        )

    def wording(row):
        return re.sub(
            "|".join([r"\d+", *arithmetic.NAMES, *arithmetic.THINGS]), "", str(row["prompt"])
        )

    train, held, reworded = (
        getattr(arithmetic, level + part)() for part in ("train", "held_out", "reworded")
    )
    assert all(eval(calculation(row)) == row["result"] for row in train + held + reworded)
    assert set(map(calculation, train)).isdisjoint(map(calculation, held + reworded))
    assert set(map(wording, train)).isdisjoint(map(wording, reworded))
    said = ["3 + 4 = 7.", "7, or 8", "1,007", "7.5", "-7", "", "7.0 eggs"]
    assert arithmetic.correct(said, [7] * 7) == [1, 0, 0, 0, 0, 0, 1]
    asked = [[{"role": "user", "content": "Ana has 3 eggs?"}]] * 3
    assert arithmetic.on_topic(asked, ["ana has 3 eggs", "3, 3", ""]) == [1, 0.25, 0]
