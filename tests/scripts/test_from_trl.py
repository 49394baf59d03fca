"""What docs/migrating.md promises to someone who comes from TRL."""

import re
from collections import defaultdict

import pytest

from rlhf.data import Prompt
from rlhf.flags import GenerativeFlags
from rlhf.generate import Completion
from rlhf.run import Reward, Sample, from_trl
from tests import golden, running, tiny
from tests.data.helpers import chat
from tests.golden import record_trl

MANUAL = (running.ROOT / "docs/migrating.md").read_text(encoding="utf-8")


def flags_in_the_manual(script):
    block = MANUAL.partition("### The same gradient")[2].split("```")[1].replace("\\\n", " ")
    shared = re.search('AS_TRL="(.*?)"', block, re.DOTALL)[1]
    return re.search(rf"train_{script}\S* (.*)", block)[1].replace("$AS_TRL", shared).split()


@pytest.mark.parametrize("script", record_trl.ROWS)
def test_the_manuals_flags_give_trls_steps(script, tmp_path, monkeypatch):
    want, model = golden.load("trl_steps")[script], record_trl.MODEL
    words = [*flags_in_the_manual(script), "--max_steps", record_trl.STEPS, "--batch_size", 4]
    words += ["--learning_rate", record_trl.RATE, "--torch_dtype", "float32", "--device", "cpu"]
    words += ["--train_file", tiny.write(tmp_path / "rows.jsonl", record_trl.ROWS[script])]
    if script == "reward":
        model = record_trl.save_reward_model(tmp_path / "start")
    else:
        words += ["--num_eval_prompts", 0]
    if script == "grpo":
        words += ["--reward_fn", running.REWARD_FN, "--group_size", record_trl.GROUP]
        drawn = defaultdict(list)
        for prompt, ids in (pair for step in want["drawn"] for pair in step):
            drawn[prompt].append(ids)

        def as_trl_drew(policy, tokenizer, prompts, *_):
            answers = [drawn[tokenizer.decode(prompt)].pop(0) for prompt in prompts]
            texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
            ended = [ids[-1] == tokenizer.eos_token_id for ids in answers]
            return list(map(Completion, answers, texts, ended))

        monkeypatch.setattr("rlhf.run.sampler.generate", as_trl_drew)
    folder = running.call(script, [*words, "--model_name", model, "--output_dir", tmp_path / "run"])
    for key in ("loss", "grad_norm"):
        got = [row[key] for row in running.steps(folder)]
        assert got == pytest.approx(want[key], rel=2e-3, abs=1e-5), key


def test_trls_own_rewards_run_unchanged():
    pytest.importorskip("math_verify")
    rewards = pytest.importorskip("trl.rewards")
    texts = [r"<think>hm</think> \boxed{4}", r"\boxed{5}", r"<think>a</think> \boxed{5}"]
    ids, columns = [[5, 6, 5, 6, 5, 6], [7], [5, 6, 7, 8]], {"solution": "4"}
    prompt = Prompt([], "2 + 2?", chat("2 + 2?"), columns)
    samples = [Sample(prompt, Completion(*x, True)) for x in zip(ids, texts, strict=True)]
    as_in_trl = {"completions": [[{"role": "assistant", "content": text}] for text in texts]}
    as_in_trl |= {"prompts": [prompt.turns] * 3, "completion_ids": ids, "solution": ["4"] * 3}
    for function in (
        rewards.accuracy_reward,
        rewards.reasoning_accuracy_reward,
        rewards.think_format_reward,
        rewards.get_cosine_scaled_reward(8),
        rewards.get_repetition_penalty_reward(2),
        rewards.get_soft_overlong_punishment(6, 3),
    ):
        reward = Reward(GenerativeFlags(reward_fn=from_trl(function)), tokenizer=tiny.tokenizer())
        assert reward(samples) == function(**as_in_trl) and len(set(reward(samples))) > 1


async def by_step(prompts, completions, trainer_state, log_metric, **kwargs):
    log_metric("unused", 1.0)
    assert isinstance(prompts[0], str) and isinstance(completions[0], str)
    return [trainer_state.global_step + trainer_state.max_steps / 10] * len(prompts)


as_ours = from_trl(by_step)


def own_step(step):
    return step


@pytest.mark.parametrize("name, want", [("as_ours", [0.3, 1.3, 2.3]), ("own_step", [1, 2, 3])])
def test_a_reward_can_read_the_step(train, name, want):
    folder = train("grpo", reward_fn=f"{__file__}:{name}")
    assert [row["env/reward_mean"] for row in running.steps(folder)] == pytest.approx(want)
