import os
import subprocess
import sys

import pytest
import torch

from rlhf import losses
from tests import running, tiny


@pytest.mark.parametrize(
    "flags, words",
    [
        ({"data": "missing.jsonl"}, ["no data file at missing.jsonl"]),
        ({"data": []}, ["is empty"]),
        ({"data": [{"a": 1, "b": 2}]}, ["a, b", "--rename_columns"]),
        ({"model": "/no/such/model"}, ["no model folder"]),
        ({"model": "nobody/nothing"}, ["nobody/nothing", "Check the name"]),
        ({"max_length": 5000}, ["--max_length 5000", "2048"]),
        ({"max_length": 3, "template_name": "zephyr"}, ["Raise --max_length"]),
        ({"cache_dir": __file__}, ["cannot use", "--cache_dir"]),
        ({"reward_model_name_or_path": "/no/judge"}, ["no model folder"]),
        ({"load_in_4bit": True}, ["--use_peft"]),
    ],
)
def test_a_mistake_ends_the_run_with_a_message_and_no_traceback(argv, tmp_path, flags, words):
    if isinstance(flags.get("data"), list):
        flags = {"data": tiny.write(tmp_path / "rows.jsonl", flags["data"])}
    run = running.Ranks("sft", argv("sft", tmp_path / "out", **flags), 1, tmp_path / "log")
    assert run.wait() == [1] and "Traceback" not in run.output and not (tmp_path / "out").exists()
    assert all(word in run.output for word in ["error: ", *words]), run.output


def ask_for_too_much():
    losses.sft_loss = lambda *_: torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_names_the_flags_that_help(argv, tmp_path):
    run = running.Ranks("sft", argv("sft", tmp_path / "out"), 1, tmp_path / "log", ask_for_too_much)
    assert (
        run.wait() == [1] and "--micro_batch_tokens" in run.output and "Traceback" not in run.output
    )


def test_remote_code_runs_only_when_asked_for(argv, tmp_path):
    model = tiny.save(tmp_path / "model")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    (tmp_path / "model/config.json").write_text(config, encoding="utf-8")
    (tmp_path / "model/own.py").write_text("raise SystemExit('own code ran')", encoding="utf-8")
    for trusted, message in ((False, "add --trust_remote_code"), (True, "own code ran")):
        words = argv("sft", tmp_path / "out", model=model, trust_remote_code=trusted)
        run = running.Ranks("sft", words, 1, tmp_path / f"log-{trusted}")
        assert (
            run.wait() == [1]
            and message in run.output
            and ("own code ran" in run.output) == trusted
        )


def test_compiling_without_a_compiler_gets_a_message(argv, tmp_path):
    command = [sys.executable, "train_sft.py", *argv("sft", tmp_path / "out", compile=True)]
    environment = os.environ | {"CXX": "no-such", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        command, cwd=running.ROOT, env=environment, capture_output=True, text=True
    )
    assert "error: --compile needs" in done.stderr and "Traceback" not in done.stderr
