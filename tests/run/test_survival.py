"""Hours of work are not lost to a kill, a signal in a reward, or one odd file or value."""

import errno
import os
import shutil
import signal
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

from rlhf.messages import UserError
from rlhf.run.process.signals import StopRequest
from rlhf.run.saving import state
from tests import running, stress, tiny

ALWAYS = 1e-9  # minutes


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def killed_in_step(step, tmp_path):
    kill = f"data.examples(step if step != {step} else __import__('os')._exit(9))"
    return running.edited("sft", tmp_path, ("data.examples(step)", kill))


@pytest.mark.parametrize("ranks, save_steps, left", [(1, 0, [5]), (2, 3, [3, 5])])
def test_one_checkpoint_rolls_by_the_clock_until_the_run_ends_well(
    argv, train, tmp_path, ranks, save_steps, left
):
    out, flags = tmp_path / "out", {"max_steps": 7, "save_steps": save_steps}
    words = argv("sft", out, save_minutes=ALWAYS, save_total_limit=1, **flags)
    assert running.Ranks(killed_in_step(6, tmp_path), words, ranks, tmp_path / "log").wait()[0]
    assert checkpoints(out) == [f"checkpoint-{step}" for step in left]
    whole = train("sft", ranks=ranks, **flags)
    resumed = train("sft", out, ranks, resume=True, save_total_limit=9, **flags)
    running.assert_identical(resumed, whole)
    assert checkpoints(out) == checkpoints(whole)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_other_signals_stop_a_run_unless_they_are_ignored(number, request):
    before = signal.getsignal(number)
    request.addfinalizer(lambda: signal.signal(number, before))
    for handler, want in ((signal.SIG_DFL, number), (signal.SIG_IGN, 0)):
        signal.signal(number, handler)
        (stop := StopRequest()).listen()
        signal.raise_signal(number)
        received = stop.on_any_rank()
        stop.stop_listening()
        assert received == want and signal.getsignal(number) == handler


def hangs_in_step_3(prompts, completions):
    """Like a careless checker, it scores 0 whatever goes wrong."""
    out = Path(os.environ.get("HANG_IN", "nowhere"))
    if stress.logged_steps(out) == 2 and os.environ["RANK"] == "0":
        try:
            (out / "hanging").touch()
            time.sleep(100)
        except BaseException:
            return [0] * len(prompts)
    return tiny.reward(prompts, completions)


@pytest.mark.parametrize("number, ranks", [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_interrupts_a_reward_and_drops_its_step(
    argv, train, tmp_path, monkeypatch, number, ranks
):
    out, flags = tmp_path / "out", {"reward_fn": f"{__file__}:hangs_in_step_3", "max_steps": 4}
    with monkeypatch.context() as patch:
        patch.setenv("HANG_IN", str(out))
        run = running.Ranks("ppo", argv("ppo", out, **flags), ranks, tmp_path / "log")
    while run.alive() and not (out / "hanging").exists():
        time.sleep(0.01)
    os.kill(run.processes[0].pid, number)
    assert run.wait(60) == [128 + number] * ranks and "Traceback" not in run.output
    assert checkpoints(out) == ["checkpoint-2"] and "saved 2 finished steps" in run.output
    resumed = train("ppo", out, ranks, resume=True, **flags)
    running.assert_identical(resumed, train("ppo", ranks=ranks, **flags))


def test_a_run_in_which_every_update_overflowed_replaces_nothing(train, tmp_path):
    before = running.weights(folder := train("sft"))
    script = running.edited("sft", tmp_path, ("scale(loss", "scale(1e9 * loss"))
    with pytest.raises(UserError, match="all 3 updates were skipped.*float16"):
        train(script, folder, torch_dtype="float16", overwrite_output_dir=True, save_steps=1)
    torch.testing.assert_close(running.weights(folder), before)


def test_a_finished_run_with_no_checkpoint_is_not_started_again_unasked(train):
    folder = train("sft")
    with pytest.raises(UserError, match="3 steps, but no checkpoint.*--model_name_or_path"):
        train("sft", folder, resume=True, max_steps=6)
    train("sft", folder, resume=True, max_steps=6, overwrite_output_dir=True)
    running.assert_identical(folder, train("sft", max_steps=6))


def keeping(tmp_path, setup, each_step, logged):
    loop = "    for step in run.steps():"
    return running.edited(
        "sft",
        tmp_path,
        ("import math", "import math\nfrom collections import Counter"),
        (loop, f"    {setup}\n{loop}\n        {each_step}\n        #"),
        ("run.log(totals)", f"run.log(totals | {{'kept': {logged}}})"),
    )


@pytest.mark.parametrize("longest_header", [state.LONGEST_HEADER, 0])
def test_nested_things_are_restored_in_place(train, tmp_path, monkeypatch, longest_header):
    monkeypatch.setattr(state, "LONGEST_HEADER", longest_header)
    setup = "history, total = [], torch.zeros(()); extra = {'history': history, 'in': [(total,)]}"
    step = "history.append(step); total += step; extra.setdefault('seen', Counter()).update('a')"
    logged = "len(history) + 10 * total + 1000 * extra['seen'].most_common()[0][1]"
    script = keeping(tmp_path, f"{setup}; run.keep(extra=extra)", step, logged)
    folder = train(script, train(script, save_steps=3), resume=True, max_steps=4)
    assert running.steps(folder)[-1]["kept"] == 4104


def test_restoring_never_writes_to_a_weight_or_twice_to_one_list():
    weight, shared, groups = torch.zeros(2), [], defaultdict(list)
    kept = {"best": weight, "a": shared, "b": shared, "groups": groups, "counts": Counter("x")}
    stored = {"best": torch.ones(2), "a": [1], "b": [2], "groups": {1: [2]}, "counts": {"x": 5}}
    state.load_into(kept, stored, {weight.untyped_storage().data_ptr()})
    assert not weight.any() and kept.pop("best").all() and kept["groups"] is groups
    assert kept == {"a": [1], "b": [2], "groups": {1: [2]}, "counts": Counter(x=5)}


def test_a_value_that_cannot_be_written_costs_nothing_else(train, tmp_path, capsys):
    script = keeping(tmp_path, "run.keep(odd=(odd := {}))", "odd['ids'] = {step}", 0)
    folder = train(script, save_steps=3)
    assert "saving without odd" in capsys.readouterr().err
    train(script, folder, resume=True, max_steps=4)
    assert "saved without odd, which starts afresh" in capsys.readouterr().err
    torch.testing.assert_close(running.weights(folder), running.weights(train("sft", max_steps=4)))


@pytest.fixture
def stopped(train):
    return train("sft", max_steps=2, save_steps=2)


def test_damaged_log_lines_are_counted_and_dropped(train, stopped, capsys):
    lines = (stopped / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    lines[1:1] = [b"\0\xff\n", b"[]\n", b'{"st\n']
    (stopped / "metrics.jsonl").write_bytes(b"".join(lines))
    assert len(running.steps(train("sft", stopped, resume=True))) == 3
    assert "damaged lines, which are dropped: 3" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["", "[1]"])
def test_a_damaged_record_is_named(train, stopped, content):
    (stopped / "rlhf.json").write_text(content, encoding="utf-8")
    for flags in ({"output": stopped, "resume": True}, {"model": stopped}):
        with pytest.raises(UserError, match="rlhf.json is damaged.*delete it"):
            train("sft", **flags)


def test_a_linked_checkpoint_resumes_and_only_the_link_is_removed(train, stopped, tmp_path):
    real = Path(shutil.move(stopped / "checkpoint-2", tmp_path / "elsewhere"))
    (stopped / "checkpoint-2").symlink_to(real)
    train("sft", stopped, resume=True, save_steps=3, save_total_limit=1)
    assert checkpoints(stopped) == ["checkpoint-3"] and (real / "state.json").exists()


def test_an_unreadable_checkpoint_is_left_as_it_is(train, stopped, monkeypatch):
    def denied(path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("rlhf.run.saving.folder.checksum", denied)
    with pytest.raises(UserError, match="cannot read .*checkpoint-2.*Permission denied"):
        train("sft", stopped, resume=True)
    assert checkpoints(stopped) == ["checkpoint-2"]


def test_a_disk_too_small_for_the_rolling_checkpoint_does_not_end_the_run(
    train, monkeypatch, capsys
):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(state, "write_tensors", full)  # which only checkpoints call
    running.assert_identical(train("sft", save_minutes=ALWAYS), train("sft"))
    assert "without a rolling checkpoint" in capsys.readouterr().err


def test_an_evaluation_neither_replaces_a_model_nor_judges_random_heads(train):
    folder = train("ilql", shared_q_head=True)
    with pytest.raises(UserError, match="--max_steps 0 would replace"):
        train("ilql", folder, max_steps=0, overwrite_output_dir=True)
    with pytest.raises(UserError, match="have --shared_q_head True"):
        train("ilql", model=folder, max_steps=0)
    with pytest.raises(UserError, match="random ones would be evaluated"):
        train("ilql", model=train("ppo"), max_steps=0)
    again = train("ilql", model=folder, max_steps=0, shared_q_head=True)
    assert running.read_log(again) == [pytest.approx(running.read_log(folder)[-1] | {"step": 0})]
