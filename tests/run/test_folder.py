"""A run removes only what a run wrote, and only once the new result is safe."""

import errno
import os

import pytest
import torch

from rlhf.messages import UserError
from rlhf.run.saving import saver, state
from tests import running, tiny
from tests.run.test_distributed import assert_same_run
from tests.run.test_errors import reward_that_fails


def contents(folder):
    markers = (".lock", ".replacing")
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in markers)
    return {path: path.read_bytes() for path in files}


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "model.safetensors", "samples.jsonl", "args.json", "checkpoint-5/a"]
)
@pytest.mark.parametrize("flags", [{}, {"overwrite_output_dir": True}, {"resume": True}], ids=str)
def test_your_file_is_never_replaced(train, tmp_path, name, flags):
    tiny.write(tmp_path / "out" / name, [{"mine": 1}])
    before = contents(tmp_path / "out")
    with pytest.raises(UserError, match=f"{name.partition('/')[0]} was made by you"):
        train("sft", tmp_path / "out", **flags)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "from before the record"])
def test_overwriting_leaves_your_files_and_nothing_of_the_old_run(train, recorded):
    folder = train("ppo", save_steps=2)
    for name in ("model-best.safetensors", "notes.json", "checkpoint-2/scores.json"):
        (folder / name).write_bytes(b"mine")
    if not recorded:
        (folder / ".written").unlink()
    train("sft", folder, overwrite_output_dir=True, use_peft=True)
    fresh = {path.name for path in contents(train("sft", use_peft=True))}
    left = {path.name: text for path, text in contents(folder).items() if path.name not in fresh}
    assert left == dict.fromkeys(["model-best.safetensors", "notes.json", "scores.json"], b"mine")


def test_a_run_does_not_replace_the_file_that_it_trains_on(train):
    folder = train("sft")
    tiny.write(folder / "samples.jsonl", tiny.pairs())
    before = contents(folder)
    with pytest.raises(UserError, match="samples.jsonl, which it reads"):
        train("sft", folder, data=folder / "samples.jsonl", overwrite_output_dir=True)
    assert contents(folder) == before


def test_a_file_that_comes_during_the_run_is_moved_aside(train, tmp_path, monkeypatch):
    save, mine = saver.save_model, tmp_path / "out/config.json"
    monkeypatch.setattr(saver, "save_model", lambda *a: (mine.write_bytes(b"mine"), save(*a)))
    assert (train("sft", mine.parent) / "config.json.yours").read_bytes() == b"mine"


@pytest.mark.parametrize("script", ["sft", "ppo"])
@pytest.mark.parametrize("flags", [{}, {"save_steps": 2}, {"use_peft": True, "merge_lora": True}])
def test_resuming_a_finished_run_changes_nothing(train, monkeypatch, script, flags):
    folder = train(script, **flags)
    (folder / "generation_config.json").write_bytes(b"{}")  # as its user has edited it
    before = contents(folder)
    monkeypatch.setattr(torch.optim.AdamW, "step", None)
    assert running.call(script, ["--output_dir", folder, "--resume"]) == folder
    assert contents(folder) == before


def test_a_finished_adapter_can_still_be_merged(train):
    folder = train("sft", train("sft", use_peft=True), use_peft=True, merge_lora=True, resume=True)
    running.assert_identical(folder, train("sft", use_peft=True, merge_lora=True))


@pytest.mark.parametrize("save_steps", [0, 1])
def test_a_failed_save_leaves_the_result_that_it_would_replace(train, monkeypatch, save_steps):
    before = contents(folder := train("sft", save_steps=3))
    monkeypatch.setattr(saver, "save_model", full)
    with pytest.raises(UserError, match="disk is full"):
        train("sft", folder, overwrite_output_dir=True, seed=1, save_steps=save_steps)
    assert contents(folder) == before


def test_a_killed_run_leaves_the_old_result_until_it_is_resumed_to_its_end(argv, train, tmp_path):
    old = running.weights(folder := train("sft"))
    kill = ("data.examples(step)", "data.examples(step if step < 3 else __import__('os')._exit(9))")
    words = argv("sft", folder, overwrite_output_dir=True, seed=1, save_steps=2)
    assert running.Ranks(running.edited("sft", tmp_path, kill), words, 1, tmp_path / "log").wait()
    torch.testing.assert_close(running.weights(folder / "replaced"), old)
    running.assert_identical(train("sft", folder, resume=True, seed=1), train("sft", seed=1))
    assert not (folder / "replaced").exists()


def test_a_failed_last_checkpoint_does_not_cost_the_final_model(train, monkeypatch):
    monkeypatch.setattr(state, "write_tensors", full)  # which only checkpoints call
    running.assert_identical(train("sft", save_steps=3), train("sft"))


@pytest.mark.parametrize(
    "before", ["    if run.eval_due():\n        evaluate(run", "    for step in"]
)
def test_a_reference_made_after_keep_is_of_the_starting_weights(train, tmp_path, before):
    line = "    reference = Reference(policy)\n"
    script = running.edited("ppo", tmp_path, (line, ""), (f"\n{before}", f"\n{line}{before}"))
    resumed = train(script, train(script, max_steps=2, save_steps=2), resume=True, max_steps=4)
    assert running.steps(resumed)[2]["objective/kl"] != 0
    assert_same_run(resumed, train(script, max_steps=4, eval_steps=2))


def test_a_record_that_has_outlived_its_run_claims_nothing(train):
    folder = train("sft")
    for path in folder.glob("[!.]*"):
        path.unlink()
    tiny.write(folder / "samples.jsonl", [{"mine": 1}])
    with pytest.raises(UserError, match="samples.jsonl was made by you"):
        train("sft", folder, overwrite_output_dir=True)


def test_another_run_in_the_folder_is_not_taken_for_a_replaced_one(train, tmp_path):
    others = [train("sft", tmp_path / "out" / name) for name in ("replaced", "replaced-good")]
    train("sft", train("sft", tmp_path / "out"), overwrite_output_dir=True)
    assert all((other / "config.json").exists() for other in others)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_run_whose_last_evaluation_failed_keeps_its_model_and_finishes_once(
    train, tmp_path, monkeypatch, has_room
):
    flags = {"reward_fn": reward_that_fails(tmp_path, 2)}
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(state, "write_tensors", state.write_tensors if has_room else full)
        train("sft", folder := tmp_path / "out", **flags)
    torch.testing.assert_close(running.weights(folder), running.weights(train("sft")))
    before = contents(train("sft", folder, resume=True, **flags))
    assert contents(train("sft", folder, resume=True, **flags)) == before
