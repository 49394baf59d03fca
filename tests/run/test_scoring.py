"""Rewards that combine, and what an evaluation says of a reward."""

import math
import random
import statistics

import pytest
import torch
import transformers as hf

from rlhf.data import Prompt, load_data
from rlhf.flags import parse
from rlhf.messages import UserError
from rlhf.run.metrics import standard_error
from tests import running, tiny
from tests.flags.test_parser import BASE, flags
from tests.run.test_distributed import assert_same_run

LENGTH = f"{__file__}:length"


def length(prompts, completions, **columns):
    assert "raw_completions" not in columns
    return [len(text) for text in completions]


def raw(prompts, completions, raw_completions):
    return [len(text) for text in raw_completions]


def test_functions_and_a_model_add_up_and_each_is_logged(train, saved):
    judge = saved("llama", ("score",))
    settings = {"reward_fn": [running.REWARD_FN, LENGTH], "reward_model_name_or_path": judge}
    settings |= {"reward_weights": ["model=-2", "length=0"], "reward_input": "text", "max_steps": 2}
    folder = train("ppo", **settings)
    net = hf.AutoModelForSequenceClassification.from_pretrained(judge)
    samples, rollouts = running.read_log(folder, "samples"), running.rollouts(folder)
    for row in samples + rollouts:
        ids = torch.tensor([tiny.tokenizer().encode(row["prompt"] + row["completion"])])
        want = {"reward": tiny.reward([], [row["completion"]])[0], "length": len(row["completion"])}
        want["model"] = net(ids).logits.item()
        assert row["reward_parts"] == pytest.approx(want, abs=1e-5)
        assert row["reward"] == pytest.approx(want["reward"] - 2 * want["model"], abs=1e-4)
    *_, step, evaluation = running.read_log(folder)
    for name in want:
        logged = step[f"reward/{name}"], evaluation[f"eval/reward/{name}"]
        for mean, rows in zip(logged, (rollouts[-4:], samples[-3:]), strict=True):
            assert mean == pytest.approx(statistics.fmean(r["reward_parts"][name] for r in rows))


def test_a_sum_over_the_reference_on_two_ranks_and_after_a_resume(train, monkeypatch):
    settings = {"reward_fn": [LENGTH, f"{__file__}:raw"], "reward_over_reference": True}
    settings["eval_steps"] = 2
    folder = train("ppo", reward_weights="raw=0.5", **settings)
    for row in running.rollouts(folder):
        parts = row["reward_parts"]
        assert parts["length"] == len(row["completion"]) - len(row["columns"]["chosen"])
        assert row["reward"] == parts["length"] + 0.5 * parts["raw"]
    half = train("ppo", ranks=2, max_steps=2, save_steps=2, reward_weights="raw=0.5", **settings)
    with pytest.raises(UserError, match="--reward_weights was"):
        train("ppo", half, resume=True, reward_weights="raw=1", **settings)
    monkeypatch.chdir(running.ROOT)  # the same files, by other paths
    settings["reward_fn"] = [f"tests/run/test_scoring.py:{name}" for name in ("length", "raw")]
    train("ppo", half, ranks=2, resume=True, reward_weights="raw=0.5", **settings)
    assert_same_run(half, folder)


def test_a_repeated_flag_adds_or_is_named(capsys):
    assert flags(f"{BASE} --reward_fn a.py:f").reward_fn == "a.py:f"
    line = (
        "--reward_fn a.py:f --reward_weights a.f=2 --reward_fn b.py:f c.py:g --reward_weights g=0"
    )
    assert flags(f"{BASE} {line}").weights_by_name() == {"a.f": 2, "b.f": 1, "g": 0}
    assert not capsys.readouterr().err
    flags(f"{BASE} --reward_model_name_or_path a --reward-model-name-or-path b")
    assert "more than once: b replaces a" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line, message",
    [
        ("--reward_fn a.py:f a.py:f", "same file and function"),
        ("--reward_fn x/a.py:f y/a.py:f", "same file and function"),
        ("--reward_fn a.py:f a.py:g --reward_weights 1 2", "NAME=NUMBER.*f, g"),
        ("--reward_fn a.py:f --reward_weights model=1", "names are: f"),
        ("--reward_fn a.py:f --reward_weights f=nan", "NAME=NUMBER"),
        ("--reward_fn a.py:f --reward_weights f=1,f=2", "once for each"),
    ],
)
def test_bad_combinations(line, message):
    with pytest.raises(UserError, match=message):
        flags(f"{BASE} {line}")


def test_rewards_in_a_config(tmp_path, capsys):
    (tmp_path / "a.py").touch()
    config = tmp_path / "a.toml"
    config.write_text('reward_fn = "a.py:f"', encoding="utf-8")
    assert flags(f"{BASE} --config {config}").reward_fn == f"{tmp_path}/a.py:f"
    text = 'reward_fn = ["a.py:f", "a.py:g"]\nreward_weights = ["g=3"]\n'
    config.write_text(f'{text}reward_model_name_or_path = "m"\nreward_label = "x"', "utf-8")
    args = flags(f"{BASE} --config {config}")
    assert args.reward_fn == [f"{tmp_path}/a.py:f", f"{tmp_path}/a.py:g"]
    assert args.weights_by_name() == {"f": 1, "g": 3, "model": 1} and not capsys.readouterr().err
    assert flags(f"{BASE} --config {config} --reward_fn b.py:h").weights_by_name() == {"h": 1}
    assert "replaces that of" in capsys.readouterr().err
    args = flags(f"{BASE} --config {config} --reward_fn b.py:g --reward_model_name_or_path m")
    assert (args.reward_label, args.weights_by_name()) == ("x", {"g": 3, "model": 1})


@pytest.mark.parametrize("n_prompts, repeats, between", [(40, 1, 1), (8, 8, 1), (8, 8, 3)])
def test_the_standard_error_is_the_spread_of_the_mean_over_new_prompts(n_prompts, repeats, between):
    rng, means, variances = random.Random(0), [], []
    prompts = [Prompt([], str(i), []) for i in range(n_prompts)] * repeats
    for _ in range(1000):
        levels = [rng.gauss(0, between) for _ in range(n_prompts)] * repeats
        scores = [rng.gauss(level, 1) for level in levels]
        means.append(statistics.fmean(scores))
        variances.append(standard_error(scores, prompts) ** 2)
    assert math.sqrt(statistics.fmean(variances)) == pytest.approx(statistics.stdev(means), rel=0.1)


def test_one_prompt_has_the_error_of_its_samples_and_one_sample_has_none():
    prompt = Prompt([], "a", [])
    assert standard_error([0, 2], [prompt] * 2) == 1 and math.isnan(standard_error([1], [prompt]))


@pytest.mark.parametrize(
    "script, settings, distinct, count",
    [
        ("ppo", {}, 3, 66),
        ("ppo", {"num_eval_prompts": 256}, 3, 3),
        ("ppo", {"eval_temperature": 0}, 3, 3),
        ("ppo", {"validation_split_percentage": 30}, 90, 90),
        ("sft", {"validation_split_percentage": 5}, 4, 4),
        ("sft", {"reward_fn": LENGTH, "validation_split_percentage": 30}, 64, 64),
    ],
)
def test_how_many_samples_an_evaluation_has(
    argv, tmp_path, capsys, script, settings, distinct, count
):
    rows = [{"prompt": f"film {i}", "completion": " good"} for i in range(300)]
    settings = {"num_eval_prompts": None, "validation_split_percentage": 1} | settings
    words = argv(script, tmp_path, data=tiny.write(tmp_path / "a.jsonl", rows), **settings)
    args = parse(running.module_of(script).Args, words)
    data = load_data(args, "prompts" if script == "ppo" else "answers")
    assert (len({p.text for p in data.eval_prompts}), len(data.eval_prompts)) == (distinct, count)
    assert len(data.train) == 300 - 3 * args.validation_split_percentage
    warned = "rests on only 3 prompts" in capsys.readouterr().err
    assert warned == (distinct == 3 and not settings["num_eval_prompts"])


def test_a_greedy_evaluation_leaves_training_as_it_was(train, saved):
    greedy, plain = train("ppo", eval_temperature=0), train("ppo", num_eval_prompts=None)
    assert running.rollouts(greedy) == running.rollouts(plain)
    net, tok = hf.AutoModelForCausalLM.from_pretrained(saved()), tiny.tokenizer()
    rows = running.read_log(greedy, "samples")[:3]
    for row in rows:
        ids = torch.tensor([tok.encode(row["prompt"])])
        said = net.generate(ids, do_sample=False, max_new_tokens=6)[0, ids.shape[1] :]
        assert row["completion"] == tok.decode(said, skip_special_tokens=True)
    first, error = running.read_log(greedy)[0], statistics.stdev(r["reward"] for r in rows) / 3**0.5
    assert (first["eval/reward_count"], first["eval/reward_stderr"]) == (3, pytest.approx(error))
    assert running.read_log(plain)[0]["eval/reward_count"] == 65  # 13 of each of 5 prompts
    repeats = running.read_log(plain, "samples")[:65:5]
    assert len({r["prompt"] for r in repeats}) == 1 < len({r["completion"] for r in repeats})
