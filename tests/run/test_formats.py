"""Checkpoints written by released versions must open and resume for ever. Never regenerate them.

`tests/fixtures/format-1/NAME/` is a run of four steps, cut back to its checkpoint after two. Its
log still holds the losses that a resumed run must reach. `format-2` is the same, on format 1's
model and data; its critic run had two ranks and sharded optimizers.
"""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch

from rlhf import noise
from rlhf.compat.old_runs import upgrade_kept
from rlhf.flags import RolloutFlags
from rlhf.flags.groups import ModelFlags
from rlhf.kl import FixedKLController
from rlhf.merge import __main__ as merge
from rlhf.messages import UserError
from rlhf.pretrained.source import Source
from rlhf.rollout import RewardScale
from tests import running

FIXTURES = running.ROOT / "tests/fixtures/format-1"
RUNS = {script: {} for script in running.SCRIPTS} | {"ppo-lora": {"use_peft": True}}
RUNS |= {"ppo_critic-2": {"use_peft": True, "lr_scheduler_type": "cosine"}}
# From before string prompts went through a chat template, and groups were shuffled whole.
RUNS |= {"grpo-chat": {"model_name_or_path": "chat-model", "train_file": "repeats.jsonl"}}
RUNS |= {"sft-cut": {"train_file": "long_chats.jsonl", "max_length": 48, "template_name": "zephyr"}}


def command(name, **flags):
    """The command that made it, with relative paths, as the fixtures hold them."""
    script = name.split("-")[0]
    if "ppo" in script or script == "grpo":
        flags |= {"reward_fn": "reward.py:reward", "mini_batch_size": 2, "ppo_epochs": 2}
    flags |= {"alpha": 0.3} if script == "ilql" else {}
    flags |= {"max_steps": 4, "save_steps": 2} | RUNS[name]
    return script, running.command(script, "model", "pairs.jsonl", name, defaults=True, **flags)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES.with_name("format-2"), tmp_path / "copy")
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy", dirs_exist_ok=True))


@pytest.fixture
def old_randomness(monkeypatch):
    """A resumed run need not repeat its release's randomness, but its losses depend on them."""
    streams = []

    def counters(seed):
        streams.append(np.random.RandomState(seed))
        return itertools.repeat(len(streams) - 1)

    def exponential(first, count):
        return torch.tensor(
            np.stack([streams[i].standard_exponential(count) for i in first])
        ).float()

    monkeypatch.setattr(RolloutFlags, "shuffle_unit", 1)
    monkeypatch.setattr(noise, "counters", counters)
    monkeypatch.setattr(noise, "exponential", exponential)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("bare", [False, True], ids=["its command", "only --resume"])
def test_a_checkpoint_resumes(name, bare, capsys, old_randomness):
    want, (script, words) = running.steps(name), command(name, resume=True)
    running.call(script, ["--output_dir", name, "--resume"] if bare else words)
    assert f"resuming from {name}/checkpoint-2" in capsys.readouterr().out
    for row, expected in zip(running.steps(name), want, strict=True):
        for key in {
            "loss",
            "lr",
            "grad_norm",
            "objective/kl",
            "objective/kl_coef",
        } & expected.keys():
            assert row[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", [name for name in RUNS if name != "reward"])
def test_a_checkpoint_is_a_model(name, capsys):
    running.call(
        "sample", ["--model_name", f"{name}/checkpoint-2", "--prompt", "a", "--max_new_tokens", 8]
    )
    assert capsys.readouterr().out.strip()


def test_a_format_1_checkpoint_of_another_script_is_refused():
    with pytest.raises(UserError, match="not made by this script"):
        running.call("dpo", command("orpo", resume=True)[1])


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "copy/sft/checkpoint-2/state.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format": 99}), encoding="utf-8")
    with pytest.raises(UserError, match="format 99.*newer"):
        running.call(*command("sft", resume=True))
    assert path.exists()


@pytest.mark.parametrize(
    "name, flag, value",
    [("ppo", "group_size", 2), ("ilql", "lam", 0.5), ("grpo-chat", "max_step_kl", 1)],
)
def test_a_flag_that_is_newer_than_a_checkpoint_cannot_change_either(name, flag, value):
    with pytest.raises(UserError, match=f"--{flag} was .* and is now {value}"):
        running.call(*command(name, resume=True, **{flag: value}))


def test_an_old_ilql_checkpoint_is_steered_at_its_runs_last_strength():
    assert Source.find(ModelFlags(), "ilql/checkpoint-2").sampling()["decode_beta"] == 4


def test_merging_an_old_ilql_adapter_keeps_its_strength(train, tmp_path):
    adapter = train("ilql", use_peft=True, decode_beta=[0, 7])
    usage = json.loads((adapter / "rlhf.json").read_bytes())
    del usage["sampling"]["decode_beta"]  # its run recorded that only in args.json
    (adapter / "rlhf.json").write_text(json.dumps(usage), encoding="utf-8")
    merged = merge.main(merge.Args(model_name_or_path=adapter, output_dir=tmp_path / "merged"))
    assert Source.find(ModelFlags(), str(merged)).sampling()["decode_beta"] == 7


@pytest.mark.parametrize("given, kappa", [(0.6, 0.15), (None, 0.6)])
def test_an_older_ppo_run_keeps_its_kl_penalty_and_its_baseline(given, kappa):
    """It divided a given κ by the scores' standard deviation, and took the baseline off first."""
    things = {"kl": FixedKLController(0.6), "scale": RewardScale(count=8, mean=1.0, spread=4.0)}
    stored = {"init_kl_coef": given, "reward_baseline": 2.0}
    flags = vars(running.module_of("ppo").Args())
    upgrade_kept(
        things, {"settings": stored | {"whiten_advantages": False}}, flags
    )  # a newer run's
    assert (things["kl"].coef, things["scale"].mean) == (0.6, 1.0)
    upgrade_kept(things, {"settings": stored}, flags)
    assert (things["kl"].coef, things["scale"].mean) == (kappa, 3.0)
