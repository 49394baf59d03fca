"""What a reward function receives, and what it may return."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from rlhf.data import Prompt
from rlhf.flags import GenerativeFlags
from rlhf.generate import Completion
from rlhf.messages import UserError
from rlhf.run import Reward, Sample, scoring
from rlhf.run.metrics import reward_summary
from tests import running, tiny
from tests.data.helpers import chat
from tests.run.test_distributed import assert_same_run

SAMPLES = [Sample(Prompt([], text, chat(text)), Completion([5], text, True)) for text in "ab"]


def reward_of(*names, **flags):
    specs = [f"{__file__}:{name}" for name in names]
    return Reward(GenerativeFlags(reward_fn=specs, **flags), tokenizer=tiny.tokenizer())


def sees_all(completions, messages, completion_ids, question, **others):
    assert set(others) == {"prompts", "prompt", "id"}
    for text, turns, ids, asked in zip(
        completions, messages, completion_ids, question, strict=True
    ):
        assert turns == chat(f"{asked} Be brief.")
        assert tiny.tokenizer().decode(ids, skip_special_tokens=True).startswith(text)
    return [len(ids) for ids in completion_ids]


def own_ended(ended):
    return ended


def test_a_function_receives_what_it_names(train, tmp_path):
    rows = [{"prompt": chat(f"{w}? Be brief."), "question": f"{w}?", "id": 1} for w in tiny.WORDS]
    flags = {"data": tiny.write(tmp_path / "a.jsonl", rows), "stop_sequences": "e"}
    logged = running.rollouts(train("ppo", reward_fn=f"{__file__}:sees_all", **flags))
    assert all(row["reward"] == len(row["tokens"]) for row in logged)
    logged = running.rollouts(train("ppo", reward_fn=f"{__file__}:own_ended", **flags))
    assert {(row["reward"], row["ended"]) for row in logged} == {(0, False), (1, True)}
    flags["data"] = tiny.write(tmp_path / "b.jsonl", [row | {"ended": 7} for row in rows])
    logged = running.rollouts(train("ppo", reward_fn=f"{__file__}:own_ended", **flags))
    assert {row["reward"] for row in logged} == {7}


async def waits(completions):
    await asyncio.sleep(0)
    return [id(asyncio.get_running_loop())] * len(completions)


def test_an_async_function_keeps_its_loop_and_works_inside_another():
    async def as_in_a_notebook():
        return reward(SAMPLES)

    reward = reward_of("waits")
    assert reward(SAMPLES) == asyncio.run(as_in_a_notebook())


def only_a(prompts):
    return [2 if prompt == "a" else None for prompt in prompts]


def one(prompts):
    return [1] * len(prompts)


def test_none_leaves_a_row_to_the_other_rewards():
    assert reward_of("only_a", "one")(SAMPLES) == [3, 1]
    assert [sample.reward_parts for sample in SAMPLES] == [{"only_a": 2, "one": 1}, {"one": 1}]


@pytest.mark.parametrize("names, weights", [(["only_a"], []), (["only_a", "one"], ["one=0"])])
def test_a_prompt_that_nothing_judges_gets_the_mean_unless_most_do(names, weights, capsys):
    reward = reward_of(*names, reward_weights=weights)
    for _ in range(20):
        assert reward(SAMPLES) == [2, 2]
    assert [sample.reward_gaps for sample in SAMPLES] == [[], ["only_a/none"]]
    assert capsys.readouterr().err.count("no reward judges the answers to 1 of 2 prompts") == 1
    with pytest.raises(UserError, match="answers to 21 of 41 prompts, such as 'b'"):
        reward(SAMPLES[1:])
    with pytest.raises(UserError, match="answers to 1 of 1 prompts"):
        reward_of(*names, reward_weights=weights)(SAMPLES[1:])


def test_one_unjudged_batch_does_not_end_a_resumed_run(monkeypatch):
    reward, run = reward_of("only_a"), SimpleNamespace(progress=SimpleNamespace(start="resumed"))
    monkeypatch.setattr(scoring.active, "get", lambda: run)
    prompts = [SAMPLES[1].prompt]
    for _ in range(scoring.ENOUGH_PROMPTS - 1):
        reward.count_unjudged(prompts, {prompts[0].key: False})
    with pytest.raises(UserError, match="no reward judges"):
        reward.count_unjudged(prompts, {prompts[0].key: False})


def for_trl(completions, **kwargs):
    return [len(completion[0]["content"]) for completion in completions]


def test_a_function_written_for_trl_gets_a_hint(capsys):
    with pytest.raises(TypeError):
        reward_of("for_trl")(SAMPLES)
    assert "not of messages as in TRL" in capsys.readouterr().err


def exits(prompts):
    sys.exit(0)


async def exits_later(prompts):
    sys.exit(0)


async def exits_in_a_task(prompts):
    return await asyncio.gather(*map(exits_later, prompts))


@pytest.mark.parametrize("name", ["exits", "exits_later", "exits_in_a_task"])
def test_a_function_cannot_end_the_run_as_a_success(name):
    with pytest.raises(UserError, match=r"called sys.exit\(0\)"):
        reward_of(name)(SAMPLES)


def negative(completions):
    return [{"a": -3, "b": -1}.get(text) for text in completions]


def test_none_is_counted_and_neither_wins_nor_loses_in_its_group():
    prompt = Prompt([], "q", chat("q"), reference="b")
    group = [Sample(prompt, Completion([5], text, True)) for text in "abc"]
    assert reward_of("negative", "one")(group) == [-2, 0, -1]
    assert reward_summary(group, [0] * 3)["reward/negative/none"] == 1 / 3
    over = reward_of("negative", "one", reward_over_reference=True)
    assert over(group) == [-2, 0, -1]
    prompt.reference = "c"  # which has no score, so no answer is above or below it
    assert over(group) == [0, 0, 0] and all(s.reward_gaps == ["negative/none"] for s in group)


def sometimes(completions):
    return [None if len(text) % 2 else -len(text) for text in completions]


def test_none_reaches_wandb_and_does_not_depend_on_the_ranks(train):
    pytest.importorskip("wandb")
    flags = {"reward_fn": [f"{__file__}:sometimes", running.REWARD_FN], "max_steps": 1}
    folder = train("grpo", batch_size=3, num_eval_prompts=5, report_to="wandb", **flags)
    assert 0 < running.steps(folder)[0]["reward/sometimes/none"] < 1
    assert_same_run(train("grpo", ranks=2, batch_size=3, num_eval_prompts=5, **flags), folder)


def test_a_stop_string_reaches_raw_completions():
    tokenizer, seen = tiny.tokenizer(), []

    def function(completions, raw_completions):
        seen.extend([*completions, *raw_completions])
        return [0]

    args = GenerativeFlags(reward_fn=function, stop_sequences=["</answer>"])
    completion = Completion(tokenizer.encode("<answer>4 </answer>\n"), "<answer>4", True)
    Reward(args, tokenizer=tokenizer)([Sample(Prompt([5], "q", chat("q")), completion)])
    assert seen == ["<answer>4", "<answer>4 </answer>"]


def test_texts_that_a_reward_model_cuts_are_counted(saved, capsys):
    args = GenerativeFlags(reward_model_name_or_path=saved("bert", ("score",)))
    prompt = Prompt([], "a", chat("a"))
    samples = [Sample(prompt, Completion([5], " cat" * n, True)) for n in (1, 2, 3, 99)]
    summary = reward_summary(samples, Reward(args)(samples))
    assert (
        summary["reward/model/cut"] == 0.25 and "1 of 4 texts were cut" in capsys.readouterr().err
    )
