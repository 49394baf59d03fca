"""A signal stops a run and saves it, whatever the reward or the terminal is doing."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import running, stress, tiny


def hangs_in_a_thread(prompts, completions):
    out = Path(os.environ["HANG_IN"])
    with ThreadPoolExecutor() as pool:
        if stress.logged_steps(out) == int(os.environ["HANG_AFTER"]):
            pool.submit(lambda: ((out / "hanging").touch(), time.sleep(600))).result()
    return tiny.reward(prompts, completions)


@pytest.mark.parametrize("steps", [0, 2])
def test_ctrl_c_saves_though_a_thread_hangs_and_the_pipe_has_closed(argv, tmp_path, steps):
    out = tmp_path / "out"
    words = argv("ppo", out, reward_fn=f"{__file__}:hangs_in_a_thread", max_steps=4)
    process = subprocess.Popen(
        [sys.executable, "train_ppo.py", *words],
        cwd=running.ROOT,
        env=os.environ | {"HANG_IN": str(out), "HANG_AFTER": str(steps)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        while process.poll() is None and not (out / "hanging").exists():
            time.sleep(0.01)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(90) == 128 + signal.SIGINT
    finally:
        process.kill()
    assert (out / "checkpoint-2/state.json").exists() == (steps == 2)


def close_the_pipe_in_step_2():
    from rlhf.run import Run

    log = Run.log

    def log_after_ctrl_c(run, metrics):
        if run.step == 2:
            reader, writer = os.pipe()
            os.close(reader)
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            signal.raise_signal(signal.SIGINT)
        log(run, metrics)

    Run.log = log_after_ctrl_c


def test_every_rank_saves_when_tee_dies_with_them(argv, tmp_path):
    words = argv("sft", tmp_path / "out", max_steps=9, eval_steps=2)
    ranks = running.Ranks("sft", words, 2, tmp_path / "log", close_the_pipe_in_step_2)
    assert ranks.wait() == [128 + signal.SIGINT] * 2
    assert (tmp_path / "out/checkpoint-2/state.json").exists()


def times_out_in_a_pool(prompts, completions):
    with multiprocessing.get_context("fork").Pool(1) as pool:  # whose exit terminates the worker
        pool.apply(int)
        pool.apply_async(time.sleep, [600]).wait(0.2)
    return tiny.reward(prompts, completions)


def test_a_pool_can_end_its_workers(argv, tmp_path):
    words = argv("ppo", tmp_path / "out", reward_fn=f"{__file__}:times_out_in_a_pool", max_steps=1)
    assert "Traceback" not in running.Ranks("ppo", words, 1, tmp_path / "log").succeed().output
