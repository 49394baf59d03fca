"""What each script does when it is given little but a model and rows."""

import functools
import json
import math
import re
import shutil
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from rlhf.data.settings import learning_rate
from rlhf.data.split import held_out_count
from rlhf.flags.groups import ModelFlags
from rlhf.heads import ValueHead
from rlhf.kl import DampedKLController
from rlhf.pretrained import load, load_policy
from rlhf.rollout import RewardScale, RolloutBuffer
from rlhf.run.metrics import degeneration
from rlhf.run.saving.folder import Folder
from tests import running, tiny
from tests.run.test_distributed import assert_same_run

ON_SAMPLES = ["ppo", "grpo", "ppo_critic", "tool"]


@pytest.fixture
def plain(train):
    return lambda *args, **flags: train(*args, **{"defaults": True} | flags)


def settings(folder):
    return json.loads((folder / "args.json").read_bytes())


@pytest.mark.parametrize("script", ["ppo", "grpo", "ilql"])
def test_ranks_and_resuming_change_nothing(plain, script):
    whole = plain(script, save_steps=2, merge_lora=False)
    assert_same_run(plain(script, ranks=2, micro_batch_tokens=20, merge_lora=False), whole)
    half = shutil.copytree(whole, f"{whole}-half", ignore=shutil.ignore_patterns("checkpoint-3"))
    Folder(Path(half)).remove_model()
    running.call(script, ["--output_dir", half, "--resume"])
    running.assert_identical(half, whole)


@pytest.mark.parametrize("script", ON_SAMPLES)
def test_rl_trains_an_adapter_and_leaves_a_whole_model_and_no_checkpoint(plain, saved, script):
    folder = plain(script)
    assert settings(folder)["use_peft"] and not [*folder.glob("adapter*"), *folder.glob("check*")]
    start, result = map(hf.AutoModelForCausalLM.from_pretrained, (saved(), folder))
    ids = torch.tensor([[5, 6, 7]])
    assert not torch.allclose(start(ids).logits, result(ids).logits, atol=1e-4)
    assert (plain(script, use_peft=True) / "adapter_config.json").exists()


def test_an_offline_script_counts_epochs_and_says_so(plain, capsys):
    folder = plain("sft", max_steps=None, batch_size=None, validation_split_percentage=None)
    assert "plan: 18 examples, 2 epochs, 6 steps of 8" in capsys.readouterr().out
    assert len(running.steps(folder)) == 6


@pytest.mark.parametrize("rows, held", [(5, 1), (200, 40), (1000, 64), (4000, 200), (10**6, 512)])
def test_the_hold_out_suits_the_file(rows, held):
    assert held_out_count(rows, None) == held


def test_the_learning_rate_is_near_the_published_ones_at_7b():
    config = hf.LlamaConfig()  # of the 7B model
    for script, published in (("sft", 2e-5), ("orpo", 1.41e-5), ("ppo", 1.5e-5)):
        args = running.module_of(script).Args()
        assert (
            1 / 4 < learning_rate(args.learning_rate_at_7b, config, args.use_peft) / published < 4
        )
    assert learning_rate(1e-5, hf.LlamaConfig(hidden_size=1024), lora=True) == 4e-4


def scaled_reward(tmp_path, factor, shift=0):
    path = tmp_path / f"reward_{len(list(tmp_path.iterdir()))}.py"
    body = f"[{factor} * x + {shift} for x in tiny.reward([], completions)]"
    path.write_text(f"from tests import tiny\ndef f(completions): return {body}", "utf-8")
    return f"{path}:f"


@pytest.mark.parametrize("script", ["ppo", "ppo_critic"])
@pytest.mark.parametrize("kappa", [None, 0.5])
def test_ppo_does_not_depend_on_the_rewards_units(plain, tmp_path, script, kappa):
    plain = functools.partial(plain, init_kl_coef=kappa)
    want = running.steps(plain(script))
    for factor, shift in ((0.01, 0), (100, -7)):
        rows = running.steps(plain(script, reward_fn=scaled_reward(tmp_path, factor, shift)))
        for name in ("loss", "grad_norm", "objective/kl", "objective/kl_coef"):
            assert [r[name] for r in rows] == pytest.approx([r[name] for r in want], abs=1e-4)


def test_rewards_that_all_tie_move_nothing(plain, saved, tmp_path):
    folder = plain("ppo", reward_fn=scaled_reward(tmp_path, 0, 0.3))
    start, result = map(hf.AutoModelForCausalLM.from_pretrained, (saved(), folder))
    torch.testing.assert_close(result.state_dict(), start.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(5))
def test_the_reward_scale_is_that_of_all_scores_so_far(seed):
    torch.manual_seed(seed)
    scores, scale = torch.randn(30, dtype=torch.float64) * 10**seed + 1e6, RewardScale()
    for batch in scores.split(seed + 1):
        scale.update(batch)
    assert scale.mean == pytest.approx(statistics.fmean(scores.tolist()))
    assert scale.spread == pytest.approx(statistics.pstdev(scores.tolist()))


def test_a_new_value_head_says_zero():
    assert not ValueHead(8)(torch.randn(5, 8) * 100).any()


@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_a_minibatch_holds_whole_groups(plain, monkeypatch, script):
    seen, minibatches = [], RolloutBuffer.minibatches

    def recording(buffer, *args):
        result = minibatches(buffer, *args)
        seen.extend([buffer.examples.index(e) for e in part] for part in result)
        return result

    monkeypatch.setattr(RolloutBuffer, "minibatches", recording)
    plain(script, batch_size=9, group_size=3, max_steps=1)
    assert sorted(sum(seen, [])) == list(range(27)) != sum(seen, [])
    assert all(len(part) == 3 * len({i // 3 for i in part}) for part in seen)


@pytest.mark.parametrize("script", ON_SAMPLES)
def test_a_step_that_has_moved_too_far_stops_and_says_so(plain, capsys, script):
    flags = {"learning_rate": 0.1, "max_steps": 1, "ppo_epochs": 3, "save_steps": 1}
    updates = []
    for limit in (None, 0):
        folder = plain(script, max_step_kl=limit, **flags)
        updates.append(json.loads((folder / "checkpoint-1/state.json").read_bytes())["updates"])
        assert ("stops updating" in capsys.readouterr().err) == (limit is None)
    assert updates[0] == 1 < updates[1]


def test_sampling_steers_as_the_ilql_run_chose(plain):
    folder = plain("ilql", decode_beta=[0, 300], learning_rate=0.05)

    def said(*more):
        words = ["--model_name", folder, "--prompt", "the", "--max_new_tokens", 8, *more]
        return running.call("sample", words)[0].completion.ids

    assert said() == said("--decode_beta", 300) != said("--decode_beta", 1)


def test_a_prompt_that_fits_the_model_is_not_cut(plain, tmp_path):
    rows = [{"prompt": "the" + " cat" * 1500}] * 2
    folder = plain("ppo", data=tiny.write(tmp_path / "a.jsonl", rows), max_steps=1, batch_size=1)
    assert running.rollouts(folder)[0]["prompt"] == rows[0]["prompt"]


@pytest.mark.parametrize("offset, dtype", [(0, torch.bfloat16), (300, torch.float32)])
def test_auto_leaves_bf16_where_it_spoils_the_log_probs(tmp_path, monkeypatch, offset, dtype):
    monkeypatch.setattr(load, "bf16_is_fast", lambda _: True)
    net, tokenizer = tiny.model("gpt_neox", len(tiny.tokenizer())), tiny.tokenizer()
    for layer in net.gpt_neox.layers:  # as in Pythia, queries and keys share a large offset
        layer.attention.query_key_value.bias.data.view(4, 3, 8)[:, :2, 4:] += offset
    net.get_output_embeddings().weight.data *= 3
    net.save_pretrained(tmp_path)
    assert load_policy(ModelFlags(model_name_or_path=str(tmp_path)), tokenizer).dtype == dtype


def test_a_frozen_policy_in_bf16_keeps_an_adapter_too_small_to_merge(plain):
    folder = plain("sft", use_peft=True, learning_rate=1e-6)
    args = ModelFlags(model_name_or_path=str(folder), torch_dtype="bfloat16")
    weights = dict(load_policy(args, tiny.tokenizer()).named_parameters())
    assert any("lora_B" in name and x.any() for name, x in weights.items())


@pytest.mark.parametrize("script", ["ppo", "grpo"])
@pytest.mark.parametrize("start", ["base", "chat", "sft", "sft and ppo", "sft on text"])
def test_only_a_model_that_should_end_loses_by_a_truncated_answer(plain, tmp_path, script, start):
    flags = {"stop_sequences": list("abc"), "max_steps": 1, "batch_size": 8}
    flags |= {"template_name": "zephyr"} if start == "chat" else {}
    if "sft" in start:
        text = tiny.write(tmp_path / "a.jsonl", [{"text": row["prompt"]} for row in tiny.pairs()])
        flags["model"] = plain("sft", data=text if "text" in start else None)
    if "ppo" in start:
        flags["model"] = plain("ppo", **flags)
    rows = running.rollouts(folder := plain(script, num_logged_rollouts=99, **flags))
    assert 0 < sum(row["ended"] for row in rows) <= len(rows) / 2
    raw, size, capped = tiny.reward([], [r["completion"] for r in rows]), 8, []
    for i, row in enumerate(rows):
        rivals = range(len(rows)) if script == "ppo" else range(i - i % size, i - i % size + size)
        worst = min((raw[j] for j in rivals if rows[j]["ended"]), default=raw[i])
        capped.append(raw[i] if row["ended"] else min(raw[i], worst))
    want = raw if start in ("base", "sft on text") else capped
    assert capped != raw and [row["reward"] for row in rows] == pytest.approx(want, abs=1e-5)
    assert running.steps(folder)[0]["env/reward_mean"] == pytest.approx(statistics.fmean(raw))


@pytest.mark.parametrize("script", ["ppo", "grpo", "ppo_critic"])
@pytest.mark.parametrize("target, factor", [(1e-9, 1.05), (100, 0.95)])
def test_against_a_reward_model_the_kl_coefficient_adapts_at_once(
    plain, saved, script, target, factor
):
    judge = saved(labels=("score",))
    folder = plain(script, reward_model_name_or_path=judge, kl_target=target, max_steps=6)
    rows = running.steps(folder)
    coefs, moves = [row["objective/kl_coef"] for row in rows], []
    assert coefs[0] == 0.2
    for row, coef in zip(rows, coefs[1:], strict=False):
        is_over = row["objective/kl"] > target
        moves.append(1.05 if is_over else 0.95)
        assert coef == pytest.approx(0.2 * math.prod(moves) * (8 if is_over else 1))
    assert factor in moves


@pytest.mark.parametrize(
    "script, flag, fixed", [("ppo", "init_kl_coef", 0.03), ("grpo", "beta", 0)]
)
def test_the_kl_coefficient_is_fixed_for_a_checker_or_if_given(plain, saved, script, flag, fixed):
    def coefs(**flags):
        return {row["objective/kl_coef"] for row in running.steps(plain(script, **flags))}

    judged = {"reward_model_name_or_path": saved(labels=("score",))}
    only_logged = {"reward_fn": running.REWARD_FN, "reward_weights": "model=0"}
    assert (
        coefs() == coefs(**judged, **only_logged) == coefs(**judged, adap_kl_ctrl=False) == {fixed}
    )
    assert coefs(**judged, **{flag: 0.5}) == {0.5}


def test_grpo_resumes_with_its_adapted_coefficient(plain, saved):
    whole = plain("grpo", reward_model_name_or_path=saved(labels=("score",)), save_steps=2)
    half = shutil.copytree(whole, f"{whole}-half", ignore=shutil.ignore_patterns("checkpoint-3"))
    Folder(Path(half)).remove_model()
    running.call("grpo", ["--output_dir", half, "--resume"])
    running.assert_identical(half, whole)


def test_the_closing_summary_shows_the_signs_of_collapse(plain, capsys):
    folder = plain("ppo", learning_rate=0.01)
    summary = capsys.readouterr().out.rpartition("before     after")[2]
    kl = statistics.fmean(row["objective/kl"] for row in running.steps(folder))
    assert re.search(rf"objective/kl, last 3 steps +0.000 +{kl:.3f}", summary)
    assert "eval/truncated" in summary and "eval/distinct_2" in summary


def test_truncation_and_repetition_are_counted():
    answers = [([1, 2, 1, 2, 1], False), ([1, 2, 3], True), ([], True), ([4], True)]
    samples = [SimpleNamespace(completion=SimpleNamespace(ids=x, ended=e)) for x, e in answers]
    assert degeneration(samples) == {"truncated": 1 / 4, "distinct_2": 3 / 6}


def test_a_slow_start_does_not_switch_the_kl_penalty_off():
    controller = DampedKLController(0.2, 2)
    for _ in range(200):
        controller.update(0.0, 32)
    assert controller.coef == pytest.approx(0.02)
    controller.update(8.0, 32)
    assert controller.coef > 0.16
