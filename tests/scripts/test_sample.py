import io
import json

import pytest

from rlhf.messages import UserError
from tests import running, tiny
from tests.data.helpers import chat

FLOAT32 = ["--torch_dtype", "float32", "--device", "cpu", "--max_new_tokens", "6"]


@pytest.mark.parametrize(
    "script, flags, extra",
    [
        ("sft", {"template_name": "alpaca", "use_peft": True}, []),
        ("ppo", {}, []),
        (
            "ilql",
            {"decode_beta": 4, "stop_sequences": "a"},
            ["--decode_beta", "4"],
        ),
    ],
)
def test_a_new_process_repeats_the_runs_last_samples(train, tmp_path, script, flags, extra):
    prompts = tiny.write(
        tmp_path / "in.jsonl", [{"prompt": p} for p in ("the cat", "a", "red dog")]
    )
    folder = train(script, eval_prompts_file=prompts, save_steps=3, learning_rate=0.01, **flags)
    want = [row["completion"] for row in running.read_log(folder, "samples")[-3:]]
    for name, model in (("final", folder), ("checkpoint", folder / "checkpoint-3")):
        words = [
            "--model_name",
            str(model),
            "--prompts_file",
            prompts,
            "--sampling_batch_size",
            "2",
        ]
        words += ["--output_file", str(tmp_path / f"{name}.jsonl"), *FLOAT32, *extra]
        running.Ranks("sample", words, 1, tmp_path / "log").succeed()
        rows = running.read_log(tmp_path, name)
        assert [row["completion"] for row in rows] == want and rows[0]["prompt"] == "the cat"


def test_one_prompt_and_a_chat_that_remembers(train, tmp_path, capsys, monkeypatch):
    rows = [{"messages": chat("hello", "good film", "hello", "no more")}]
    flags = {"template_name": "chatml", "max_steps": 80, "learning_rate": 0.01}
    folder = train("sft", data=tiny.write(tmp_path / "a.jsonl", rows), **flags)
    words = ["--model_name", folder, "--temperature", 0, *FLOAT32]
    capsys.readouterr()
    running.call("sample", [*words, "--prompt", "hello", "--stop_sequences", "film"])
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\nhello\n/new\nhello\n"))
    running.call("sample", words)
    assert capsys.readouterr().out == "good\ngood film\nno more\ngood film\n"


def test_steering_needs_heads_and_an_output_is_never_replaced(saved, tmp_path):
    with pytest.raises(UserError, match="no ILQL heads"):
        running.call("sample", ["--model_name", saved(), "--prompt", "a", "--decode_beta", 4])
    path = tiny.write(tmp_path / "a.jsonl", [{"prompt": "a"}])
    with pytest.raises(UserError, match="exists"):
        running.call(
            "sample", ["--model_name", saved(), "--prompts_file", path, "--output_file", path]
        )
    assert json.loads((tmp_path / "a.jsonl").read_bytes()) == {"prompt": "a"}
