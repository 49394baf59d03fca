import errno
import functools
import os
import random
import shlex
import shutil
import signal
import tempfile
import time

import pytest
import torch
import transformers as hf

from rlhf.messages import UserError
from rlhf.run.saving import saver, state
from rlhf.run.saving.folder import Folder
from tests import running, stress, tiny
from tests.run.test_distributed import assert_same_run

# 17 rows in steps of 8: step 4 is inside the second epoch.
LONG = {
    "max_steps": 7,
    "batch_size": 8,
    "save_steps": 4,
    "eval_steps": 2,
    "lr_scheduler_type": "linear",
}


def as_if_killed_after_step_4(folder):
    copy = shutil.copytree(folder, f"{folder}-{len(os.listdir(folder.parent))}")
    shutil.rmtree(f"{copy}/checkpoint-7")
    Folder(folder.parent / copy).remove_model()
    with open(f"{copy}/metrics.jsonl", "a", encoding="utf-8") as log:
        log.write('{"step": 8, "lo')
    return folder.parent / copy


@pytest.mark.parametrize(
    "ranks, flags",
    [(1, {}), (2, {"use_peft": True, "lora_dropout": 0.3}), (3, {"shard_optimizer": True})],
)
@pytest.mark.parametrize("script", running.SCRIPTS)
def test_resuming_is_exact(train, script, ranks, flags):
    whole = train(script, ranks=ranks, **LONG, **flags)
    resumed = train(script, as_if_killed_after_step_4(whole), ranks, resume=True, **LONG, **flags)
    running.assert_identical(resumed, whole)
    if ranks == 1:
        moved = train(
            script, as_if_killed_after_step_4(whole), 2, resume=True, shard_optimizer=True, **LONG
        )
        assert_same_run(moved, whole)
    if ranks == 2:
        assert not (whole / "checkpoint-4/model.safetensors").exists()
    if ranks == 3:
        assert_same_run(train(script, as_if_killed_after_step_4(whole), resume=True, **LONG), whole)


@pytest.mark.parametrize("script", running.SCRIPTS)
def test_a_kill_loses_nothing(argv, tmp_path, script):
    stress.kill_and_resume(
        script, functools.partial(argv, script), tmp_path, 1, 1, random.Random(0)
    )


@pytest.mark.parametrize("number, ranks", [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_to_one_rank_stops_all_with_a_command_that_resumes(
    argv, train, tmp_path, number, ranks
):
    out, flags = tmp_path / "out", {"max_steps": 10_000}
    run = running.Ranks("sft", argv("sft", out, **flags), ranks, tmp_path / "log")
    while run.alive() and not stress.logged_steps(out):
        time.sleep(0.01)
    os.kill(run.processes[-1].pid, number)
    assert run.wait() == [128 + number] * ranks and "Traceback" not in run.output
    done, words = stress.logged_steps(out), shlex.split(run.output.splitlines()[-1])
    assert (out / f"checkpoint-{done}").exists() and not (out / "config.json").exists()
    words = [*words[words.index("--model_name_or_path") :], "--max_steps", str(done + 2)]
    running.Ranks("sft", words, ranks, tmp_path / "log").succeed()
    running.assert_identical(out, train("sft", ranks=ranks, max_steps=done + 2))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer-0.safetensors", "state.json"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(train, capsys, name):
    whole, hurt = train("sft", **LONG), train("sft", **LONG)
    Folder(hurt).remove_model()
    path = hurt / "checkpoint-7" / name
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    running.assert_identical(train("sft", hurt, resume=True, **LONG), whole)
    printed = capsys.readouterr()
    assert (
        "checkpoint-7 is damaged" in printed.err
        and f"resuming from {hurt}/checkpoint-4" in printed.out
    )


def test_changes_are_named_and_refused_unless_harmless(train, tmp_path):
    folder = train("sft", save_steps=3)
    other = tiny.write(tmp_path / "other.jsonl", tiny.pairs()[::-1])
    for flags, message in [
        ({"learning_rate": 0.5, "seed": 1}, "--seed was 0 and is now 1; --learning_rate was 0.001"),
        ({"data": other}, "training data"),
        ({"template_name": "hh"}, "template"),
        ({"max_steps": 2}, "--max_steps"),
    ]:
        with pytest.raises(UserError, match=message):
            train("sft", folder, resume=True, **flags)
    with pytest.raises(UserError, match="not made by this script"):
        train("orpo", folder, resume=True)
    moved = tiny.write(tmp_path / "moved.jsonl", tiny.pairs())
    train("sft", folder, resume=True, max_steps=5, data=moved, micro_batch_tokens=9)
    assert [row["step"] for row in running.steps(folder)] == [1, 2, 3, 4, 5]


def test_an_earlier_result_is_kept_unless_told(train):
    folder = train("sft")
    (folder / "notes.txt").write_text("mine", encoding="utf-8")
    before = running.weights(folder)
    for flags, message in [
        ({}, "--overwrite_output_dir"),
        (
            {"resume": True, "seed": 1},
            "--seed",
        ),  # no checkpoint, and it would not be the same model
        ({"model": folder, "overwrite_output_dir": True}, "would replace the model"),
        ({"overwrite_output_dir": True, "eval_prompts_file": "none.txt"}, "no data file"),
        ({"overwrite_output_dir": True, "reward_fn": "none.py:f"}, "no such Python file"),
    ]:
        with pytest.raises(UserError, match=message):
            train("sft", folder, **flags)
    torch.testing.assert_close(running.weights(folder), before)
    train("sft", folder, overwrite_output_dir=True, use_peft=True, max_steps=1)
    assert len(running.steps(folder)) == 1 and (folder / "notes.txt").exists()
    assert not (folder / "model.safetensors").exists()


def test_two_runs_cannot_share_a_folder(argv, tmp_path):
    (owner := Folder(tmp_path / "out")).claim(may_hold_result=False)
    second = running.Ranks("sft", argv("sft", owner.path, resume=True), 1, tmp_path / "log")
    assert second.wait() == [1] and "another run is using" in second.output


def test_a_full_disk_leaves_the_last_checkpoint_good(train, tmp_path, monkeypatch):
    def save_file(*args, save=state.write_tensors):
        save(*args)
        if (tmp_path / "out/checkpoint-2").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    flags = {"save_steps": 1, "save_total_limit": 1, "max_steps": 4}
    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match="disk is full.*checkpoint-2 is still good"),
    ):
        patch.setattr(state, "write_tensors", save_file)
        train("sft", tmp_path / "out", **flags)
    assert [path.name for path in (tmp_path / "out").iterdir() if path.is_dir()] == ["checkpoint-2"]
    hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out/checkpoint-2")
    resumed = train("sft", tmp_path / "out", resume=True, **flags)
    running.assert_identical(resumed, train("sft", max_steps=4))


def test_a_failed_merge_keeps_the_adapter(train, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("rlhf.pretrained.save.write_weights", full)
    with pytest.raises(UserError, match="disk is full"):
        train("sft", tmp_path / "out", use_peft=True, merge_lora=True)
    running.assert_identical(tmp_path / "out", train("sft", use_peft=True))


def test_a_signal_does_not_break_the_final_save(train, monkeypatch, request):
    # A shell starts its background jobs with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    save = saver.save_model
    monkeypatch.setattr(
        saver, "save_model", lambda *a: signal.raise_signal(signal.SIGINT) or save(*a)
    )
    assert (train("sft") / "config.json").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_changed_columns_matter_to_a_reward_function(train, tmp_path):
    old, new = (
        tiny.write(tmp_path / f"{n}.jsonl", [r | {"key": n} for r in tiny.pairs()]) for n in "ab"
    )
    with pytest.raises(UserError, match="training data"):
        train("ppo", train("ppo", data=old, save_steps=3), data=new, resume=True)


def in_a_folder_of_its_own():
    os.chdir(tempfile.mkdtemp(dir=os.environ["HF_HOME"]))


def test_shards_need_a_shared_folder(argv, tmp_path):
    words = argv("sft", "out", shard_optimizer=True)
    run = running.Ranks("sft", words, 2, tmp_path / "log", in_a_folder_of_its_own)
    assert run.wait() == [1, 1] and "do not share" in run.output


def test_another_programs_checkpoint_is_left_alone(train, saved, tmp_path):
    theirs = shutil.copytree(saved(), tmp_path / "out/checkpoint-500")
    with pytest.raises(UserError, match="another program"):
        train("sft", theirs.parent, resume=True)
    assert theirs.exists()


def test_a_model_with_several_chat_templates_can_be_replaced(train, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "rag": "{{ documents }}"}
    model = tiny.save(tmp_path / "model", tok=tokenizer)
    folder = train("sft", model=model, use_peft=True, merge_lora=True, template_name="none")
    assert set(hf.AutoTokenizer.from_pretrained(folder).chat_template) == {"default", "rag"}


def test_an_old_checkpoint_does_not_replace_a_model_that_trained_longer(train):
    folder = train("sft", max_steps=2, save_steps=2)
    train("sft", folder, resume=True, max_steps=5, save_steps=0)
    before = {path: path.read_bytes() for path in folder.glob("*.*") if path.is_file()}
    with pytest.raises(UserError, match="the model of 5 steps .* with one of 3"):
        train("sft", folder, resume=True, max_steps=3)
    assert all(path.read_bytes() == content for path, content in before.items())
