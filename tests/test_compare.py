import re
import signal
import statistics
import subprocess
import sys

import pytest

from rlhf.compare.__main__ import main
from tests import running, tiny


def scored(path, rewards, text="x", **more):
    """`rewards` has a list for each prompt."""
    rows = [{"prompt": p, "completion": text, "reward": x} for p, xs in rewards.items() for x in xs]
    return str(tiny.write(path, [row | more for row in rows]))


def test_two_files_are_paired_by_prompt(tmp_path, capsys):
    before = {"a": [0, 0], "b": [10], "c": [1, 0], "d": [5], "e": [0], "alone": [99]}
    after = {"e": [3], "d": [4], "c": [0.5], "b": [12], "a": [1, 0]}
    files = scored(tmp_path / "a.jsonl", before), scored(tmp_path / "b.jsonl", after, "xyz")
    main([*files, "--show", "3"])
    said = capsys.readouterr().out
    error = statistics.stdev([0.5, 2, 0, -1, 3]) / 5**0.5
    assert f"3.1 → 4: a difference of +0.9 ± {error:.2f} (standard error), over 5 prompts" in said
    assert "3 wins, 1 ties, 1 losses" in said and "1 → 3 characters" in said
    assert "left out: 1 prompts" in said and re.findall(r"prompt  '(.)'", said) == ["e", "d", "b"]


@pytest.mark.parametrize(
    "other, flags, cause",
    [({"b": [1]}, [], "share no prompt"), ({"a": [None]}, [], "line 1 lacks a prompt or a reward")]
    + [({"a": [1]}, ["--reward_fn", "f"], "scored already")],
)
def test_what_cannot_be_compared_is_refused(tmp_path, other, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main(
            [scored(tmp_path / "a.jsonl", {"a": [0]}), scored(tmp_path / "b.jsonl", other), *flags]
        )


def test_two_models_give_what_the_run_itself_said(train, saved, tmp_path, capsys, monkeypatch):
    prompts = tiny.write(tmp_path / "prompts.jsonl", [{"prompt": word} for word in tiny.WORDS[:9]])
    flags = {"eval_prompts_file": prompts, "num_eval_prompts": None, "learning_rate": 0.01}
    folder = train("ppo", **flags)
    own = re.search(r"(?s)(?<=\n)reward  .*characters", capsys.readouterr().out)[0]
    monkeypatch.chdir(running.ROOT)
    words = f"--prompts_file {prompts} --reward_fn {running.REWARD_FN} --max_new_tokens 6"
    main([saved(), str(folder), *words.split(), "--torch_dtype", "float32"])
    assert capsys.readouterr().out.startswith(own) and "over 9 prompts" in own
    assert "9 ties" not in own


def test_rows_that_end_alike_are_told_apart(saved, tmp_path, capsys):
    rows = [{"prompt": "guess", "secret": i % 3} for i in range(6)]
    words = ["--model_name_or_path", saved(), "--reward_fn", running.REWARD_FN]
    words += ["--prompts_file", tiny.write(tmp_path / "a.jsonl", rows), "--max_new_tokens", 2]
    running.call("sample", [*words, "--output_file", tmp_path / "out.jsonl"])
    main([str(tmp_path / "out.jsonl")] * 2)
    assert "over 3 prompts" in capsys.readouterr().out


def interrupt_in_step_2():
    from rlhf.run import Run

    log = Run.log

    def then_interrupt(run, metrics):
        log(run, metrics)
        if run.step == 2:
            signal.raise_signal(signal.SIGINT)

    Run.log = then_interrupt


def test_after_ctrl_c_what_was_saved_can_be_evaluated_and_compared(argv, train, tmp_path, capsys):
    flags = {"learning_rate": 0.01, "use_peft": True, "stop_sequences": ["a b", "$x"]}
    words = argv("ppo", tmp_path / "my run", max_steps=5, **flags)
    ranks = running.Ranks("ppo", words, 1, tmp_path / "log", interrupt_in_step_2)
    assert ranks.wait() == [128 + signal.SIGINT]
    later = train("ppo", model=tmp_path / "my run/checkpoint-2", max_steps=0, **flags)
    files = [folder / "samples.jsonl" for folder in (tmp_path / "my run", later)]
    said = subprocess.check_output([sys.executable, "-m", "rlhf.compare", *files], cwd=running.ROOT)
    capsys.readouterr()
    train("ppo", max_steps=2, **flags)
    assert said.decode().splitlines()[0] in capsys.readouterr().out
