"""The scripts and examples of earlier releases run unchanged, and train as today's do."""

import re
import shutil

import pytest
import torch

from rlhf.run import Run
from tests import running
from tests.run.test_distributed import assert_same_run
from tests.running import FIRST_RELEASE, SECOND_RELEASE

FLAGS = {"lr_scheduler_type": "linear", "warmup_steps": 1, "save_steps": 2, "eval_steps": 2}


def todays(name, folder):
    """Today's ORPO sums zeros where the old one selected, so its logged loss rounds differently."""
    selects = ("logp.where(batch.seq % 2 == 0, 0)", "logp[batch.seq % 2 == 0]")
    return running.edited(name, folder, selects) if name == "orpo" else name


def test_orpo_with_zeros_learns_the_same_weights_to_the_last_bit(train, tmp_path):
    got, want = train("orpo", **FLAGS), train(todays("orpo", tmp_path), **FLAGS)
    torch.testing.assert_close(running.weights(got), running.weights(want), rtol=0, atol=0)
    for row, other in zip(running.timeless(got), running.timeless(want), strict=True):
        assert row == pytest.approx(other, rel=1e-6)


@pytest.mark.parametrize("name", [*running.SCRIPTS, "dpo", "grpo"])
def test_a_script_trains_and_resumes_as_todays(train, tmp_path, name):
    old, new = FIRST_RELEASE / f"train_{name}.py", todays(name, tmp_path)
    want = train(new, **FLAGS)
    folder = train(old, **FLAGS)
    running.assert_identical(folder, want, old=True)
    for script, resumed in ((new, folder), (old, shutil.copytree(want, f"{want}-copy"))):
        shutil.rmtree(f"{resumed}/checkpoint-3")  # each goes on from the other's checkpoint
        running.assert_identical(train(script, resumed, resume=True, **FLAGS), want, old=True)
    assert_same_run(train(old, ranks=2, shard_optimizer=True, micro_batch_tokens=20, **FLAGS), want)


@pytest.mark.parametrize("name", [*running.SCRIPTS, "dpo", "grpo", "ppo_critic", "distill", "tool"])
def test_a_script_of_the_second_release_trains_as_todays(train, saved, tmp_path, name):
    flags = FLAGS | ({"teacher_name_or_path": saved("llama")} if name == "distill" else {})
    old, new = SECOND_RELEASE / f"train_{name}.py", todays(name, tmp_path)
    want = train(new, **flags)
    running.assert_identical(folder := train(old, **flags), want, old=True)
    shutil.rmtree(folder / "checkpoint-3")
    running.assert_identical(train(new, folder, resume=True, **flags), want, old=True)
    if name in ("sft", "ppo_critic"):
        assert_same_run(train(old, ranks=2, micro_batch_tokens=20, **flags), want)


def test_the_second_releases_minimal_example(saved, tmp_path):
    losses = []
    for folder in (running.ROOT / "examples", SECOND_RELEASE):
        words, log = [saved(), str(tmp_path / folder.name)], tmp_path / f"{folder.name}.log"
        output = running.Ranks(folder / "minimal_sft.py", words, 1, log).succeed().output
        losses.append([float(x) for x in re.findall(r"loss ([\d.]+)", output)])
    assert losses[0] and losses[1] == pytest.approx(losses[0], abs=1e-4)


def test_a_run_still_has_every_attribute_that_it_had(train, monkeypatch):
    names = """args data show total_steps step first_step finished_step saved_step evaluated_step
        counts seconds scored group_size signal_watch stop_request logger holds_result earlier
        folder checkpoint model saver guard identity bar started updates_before optimizer
        open_folder begin open_logs scalers diverged timed write_checkpoint save_after_error"""
    missing = []
    monkeypatch.setattr(
        Run,
        "save_model",
        lambda run: missing.append([n for n in names.split() if not hasattr(run, n)]),
    )
    train("sft")
    assert missing == [[]]


def test_sample(saved, capsys):
    said = []
    for script in ("sample", FIRST_RELEASE / "sample.py", SECOND_RELEASE / "sample.py"):
        running.call(script, ["--model_name", saved(), "--prompt", "a", "--max_new_tokens", 8])
        said.append(capsys.readouterr().out)
    assert said[0] == said[1] == said[2] and said[0].strip()
