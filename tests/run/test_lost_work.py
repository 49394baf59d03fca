"""Whatever happens to the process, the disk or the folders, finished work is kept."""

import errno
import json
import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from rlhf.merge import __main__ as merge
from rlhf.messages import UserError
from rlhf.pretrained import files
from rlhf.run import Run
from rlhf.run.logs import log
from rlhf.run.saving import folder
from tests import running, stress, tiny

FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def after_step(monkeypatch, step, action):
    record = Run.log

    def log_and_act(run, metrics):
        record(run, metrics)
        if run.step == step:
            action()

    monkeypatch.setattr(Run, "log", log_and_act)


def stops_when_told(completions):
    if os.environ.get("STOP") == "signal":
        signal.raise_signal(signal.SIGTERM)
    if os.environ.get("STOP") == "error":
        raise ZeroDivisionError
    return tiny.reward([], completions)


@pytest.mark.parametrize("how", ["signal", "error"])
@pytest.mark.parametrize("command", ["the same", "without overwrite", "bare"])
def test_resuming_a_run_that_stopped_before_it_replaced_a_result(train, monkeypatch, how, command):
    flags = {"reward_fn": f"{__file__}:stops_when_told", "num_eval_prompts": 0, "save_steps": 3}
    out = train("ppo", **flags)
    old, flags["learning_rate"] = running.weights(out), 0.01
    monkeypatch.setenv("STOP", how)
    with pytest.raises((SystemExit, ZeroDivisionError)):
        train("ppo", out, overwrite_output_dir=True, **flags)
    torch.testing.assert_close(running.weights(out), old, rtol=0, atol=0)
    monkeypatch.delenv("STOP")
    if command == "bare":
        running.call("ppo", ["--output_dir", out, "--resume"])
    else:
        train("ppo", out, resume=True, overwrite_output_dir=command == "the same", **flags)
    running.assert_identical(out, train("ppo", **flags))
    assert not list(out.glob("*repla*"))


def test_an_unfinished_run_is_not_lost_to_a_failed_overwrite(train, monkeypatch):
    flags = {"reward_fn": f"{__file__}:stops_when_told", "save_steps": 3}
    ((out := train("ppo", **flags)) / "config.json").unlink()
    monkeypatch.setenv("STOP", "error")
    with pytest.raises(ZeroDivisionError):
        train("ppo", out, overwrite_output_dir=True, **flags)
    with pytest.raises(UserError, match="unfinished run.*--overwrite_output_dir.*delete"):
        train("ppo", out, resume=True, **flags)
    assert (out / "checkpoint-3").exists()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("change", ["deleted", "retrained"])
@pytest.mark.parametrize("targets", [None, "all,lm_head"])
def test_an_adapter_is_merged_though_its_starting_folder_has_gone(
    train, saved, tmp_path, monkeypatch, family, change, targets
):
    flags = {"use_peft": True, "merge_lora": True, "target_modules": targets}
    want = train("sft", model=saved(family), **flags)
    start = shutil.copytree(saved(family), tmp_path / "start")

    def lose_the_start():
        shutil.rmtree(start)
        if change == "retrained":
            tiny.save(start, family, initializer_range=0.5)

    after_step(monkeypatch, 1, lose_the_start)
    got, ids = train("sft", model=start, **flags), torch.arange(9)[None]
    logits = [hf.AutoModelForCausalLM.from_pretrained(x)(ids).logits for x in (got, want)]
    torch.testing.assert_close(*logits)


def hangs_in_step_3(messages):
    if stress.logged_steps(Path(os.environ["HANG_IN"])) == 2:
        os.kill(os.getpid(), signal.SIGTERM)
        signal.pause()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reply_that_hangs_is_interrupted(argv, tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("HANG_IN", str(out := tmp_path / "out"))
    flags = {"reply_fn": f"{__file__}:hangs_in_step_3", "stop_sequences": list("aeiou")}
    run = running.Ranks("ppo", argv("ppo", out, max_steps=9, **flags), ranks, tmp_path / "log")
    assert run.wait() == [128 + signal.SIGTERM] * ranks, run.output
    assert list(out.glob("checkpoint-*/state.json"))


@pytest.mark.parametrize("writes", range(1, 8))
def test_on_a_full_disk_the_earlier_result_returns(train, monkeypatch, writes):
    out = train("sft")
    old, left = {path.name: path.read_bytes() for path in out.glob("[!.]*")}, iter(range(writes))
    opener = Path.open

    def open_until_full(path, mode="r", *args, **kwargs):
        if out in path.parents and mode[0] != "r" and next(left, None) is None:
            raise FULL
        return opener(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises((OSError, UserError)):
        patch.setattr(Path, "open", open_until_full)
        patch.setattr(files, "save_file", lambda _, path, __: path.open("wb"))
        train("orpo", out, overwrite_output_dir=True, max_steps=9)
    assert {path.name: path.read_bytes() for path in out.glob("[!.]*")} == old
    train("orpo", out, resume=True)
    assert json.loads((out / "args.json").read_bytes())["script"] == "train_orpo.py"


def test_a_full_disk_at_any_log_line_loses_nothing(train, monkeypatch):
    out, append = train("sft"), log.append

    def fail_at_step_2(path, rows):
        if rows[0]["step"] == 2:
            raise FULL
        append(path, rows)

    monkeypatch.setattr(log, "append", fail_at_step_2)
    with pytest.raises(OSError):
        train("sft", out, overwrite_output_dir=True)
    assert (out / "checkpoint-2/state.json").exists()


def test_a_merge_on_a_full_disk_can_be_tried_again(train, tmp_path, monkeypatch):
    adapter = train("sft", use_peft=True)
    args = merge.Args(model_name_or_path=adapter, output_dir=tmp_path / "merged/model")

    def fail(*_):
        raise FULL

    with monkeypatch.context() as patch, pytest.raises(UserError, match="the disk is full"):
        patch.setattr(files, "save_file", fail)
        merge.main(args)
    assert not list(tmp_path.glob("merged/*"))
    assert (merge.main(args) / "config.json").exists()


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("removed", [".", "metrics.jsonl", "rollouts.jsonl", "args.json"])
def test_a_run_saves_though_its_folder_or_a_log_is_removed(
    train, tmp_path, monkeypatch, step, removed
):
    want, out = train("ppo"), tmp_path / "out"
    after_step(monkeypatch, step, lambda: folder.remove(out / removed))
    train("ppo", out, save_steps=2)
    torch.testing.assert_close(running.weights(out), running.weights(want), rtol=0, atol=0)
    assert running.timeless(out)[-1] == running.timeless(want)[-1]
    train("ppo", out, resume=True, max_steps=4)


def test_a_run_whose_folder_was_removed_leaves_the_next_owner_alone(train, tmp_path, monkeypatch):
    other, out = train("orpo"), tmp_path / "out"
    after_step(monkeypatch, 1, lambda: (shutil.rmtree(out), shutil.copytree(other, out)))
    with pytest.raises(UserError, match="holds an earlier result"):
        train("sft", out)
    running.assert_identical(out, other)


def test_main_runs_outside_the_main_thread(train):
    with ThreadPoolExecutor() as pool:
        running.assert_identical(pool.submit(train, "ppo").result(), train("ppo"))


@pytest.mark.parametrize("edited", ["model", "reward_model_name_or_path"])
def test_a_resumed_run_notices_an_edited_config(train, saved, tmp_path, edited):
    flags = {"model": shutil.copytree(saved("llama"), tmp_path / "start")}
    flags["reward_model_name_or_path"] = shutil.copytree(saved("llama", ("a",)), tmp_path / "judge")
    out, path = train("ppo", save_steps=3, **flags), flags[edited] / "config.json"
    config = json.loads(path.read_bytes())
    path.write_text(json.dumps(config | {"rms_norm_eps": 0.1}), encoding="utf-8")
    with pytest.raises(UserError, match=f"--{edited}.* another config"):
        train("ppo", out, resume=True, max_steps=4, **flags)
    path.write_text(json.dumps(config, indent=7), encoding="utf-8")
    train("ppo", out, resume=True, max_steps=4, **flags)


@pytest.mark.parametrize("use_peft", [False, True])
def test_weights_have_the_permissions_of_other_files(train, use_peft):
    out = train("ppo", use_peft=use_peft, save_steps=3)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in out.glob("**/*.safetensors")}
    assert modes == {stat.S_IMODE((out / "args.json").stat().st_mode)}


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_config_may_name_its_weights(train, saved, tmp_path, use_peft):
    start = shutil.copytree(saved(), tmp_path / "start")
    (start / "model.safetensors").rename(start / "weights.safetensors")
    config = files.read_json(start / "config.json") | {
        "transformers_weights": "weights.safetensors"
    }
    files.write_json(start / "config.json", config)
    flags = {"use_peft": use_peft, "merge_lora": use_peft}
    got, want = train("sft", model=start, **flags), train("sft", **flags)
    assert (
        load_file(got / "model.safetensors").keys() == load_file(want / "model.safetensors").keys()
    )
    states = [hf.AutoModelForCausalLM.from_pretrained(x).state_dict() for x in (got, want)]
    torch.testing.assert_close(*states)
