import io
import itertools
import json
import statistics

import pytest

import sample as sample_script
from rlhf.lora import LoRA
from rlhf.messages import UserError
from tests import running, tiny
from tests.data.helpers import chat
from tests.scripts.test_examples import record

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


def by_key(prompts, completions, key):
    return [k * len(text) for k, text in zip(key, completions, strict=True)]


def test_answers_are_scored_and_the_best_is_kept(saved, tmp_path, capsys, monkeypatch):
    keys = [1, -1, 2, -2, 3]
    path = tiny.write(tmp_path / "in.jsonl", [{"prompt": f"a {k}", "key": k} for k in keys])
    words = ["--model_name", saved(), "--prompts_file", path, *FLOAT32]
    words += ["--reward_fn", f"{__file__}:by_key"]

    def run(name, *more):
        running.call("sample", [*words, "--output_file", tmp_path / f"{name}.jsonl", *more])
        return running.read_log(tmp_path, name)

    one = run("one")
    scores = [row["reward"] for row in one]
    assert scores == by_key([], [row["completion"] for row in one], keys)
    want = f"reward {statistics.fmean(scores):.4g} ± {statistics.stdev(scores) / 5**0.5:.2g} "
    assert want in capsys.readouterr().out

    calls = record(monkeypatch, running.module_of("sample"), "generate")
    best = run("best", "--best_of", 4)
    for i, (key, row) in enumerate(zip(keys, best, strict=True)):
        texts = [completion.text for completion in calls[0][1][4 * i : 4 * i + 4]]
        assert len(set(texts)) == 4 and texts[0] == one[i]["completion"]
        assert row["reward"] == key * len(row["completion"]) == max(key * len(t) for t in texts)
    more = ["--reward_fn", running.REWARD_FN, "--reward_weights", "reward=0"]
    in_pieces = run("pieces", "--best_of", 4, "--sampling_batch_size", 1, *more)
    assert [row.pop("reward_parts")["by_key"] for row in in_pieces] == [r["reward"] for r in best]
    assert in_pieces == best


def test_one_prompt_and_a_chat_print_only_the_best(saved, tmp_path, capsys, monkeypatch):
    words = ["--model_name", saved(), *FLOAT32, "--best_of", 3]
    words += ["--reward_model_name_or_path", saved("llama", ("score",))]
    path = tiny.write(tmp_path / "a.jsonl", [{"prompt": "a"}])
    running.call("sample", [*words, "--prompts_file", path])
    row = json.loads(capsys.readouterr().out)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    for more in (["--prompt", "a"], []):
        running.call("sample", [*words, *more])
        out, err = capsys.readouterr()
        assert out == row["completion"] + "\n" and f"reward {row['reward']:.4g}, best of 3" in err


@pytest.mark.parametrize(
    "words, message",
    [
        (["--best_of", 2], "needs a reward"),
        (["--best_of", 2, "--temperature", 0, "--reward_fn", running.REWARD_FN], "greedy"),
        (["--reward_fn", f"{__file__}:by_key"], "by_key.*'key'"),
        (["--reward_fn", running.REWARD_FN, "--reward_over_reference"], "needs an answer"),
    ],
)
def test_mistakes_with_rewards(saved, words, message):
    with pytest.raises(UserError, match=message):
        running.call("sample", ["--model_name", saved(), "--prompt", "a", *FLOAT32, *words])


def has_a(completions):
    return ["a" in text for text in completions]


def test_every_sample_is_written_and_pass_at_k_counts_the_subsets(saved, tmp_path, capsys):
    path = tiny.write(tmp_path / "in.jsonl", [{"question": w, "id": w} for w in tiny.WORDS])
    words = ["--model_name", saved(), "--prompts_file", path, *FLOAT32, "--num_samples", 5]
    words += ["--reward_fn", f"{__file__}:has_a", "--sampling_batch_size", 3]
    running.call("sample", [*words, "--output_file", tmp_path / "out.jsonl"])
    rows, said = running.read_log(tmp_path, "out"), capsys.readouterr().out
    want = [(n, {"question": w, "id": w}) for n, w in enumerate(tiny.WORDS, 1) for _ in range(5)]
    assert [(row["row"], row["columns"]) for row in rows] == want
    groups = [[row["reward"] for row in rows[i : i + 5]] for i in range(0, len(rows), 5)]
    for k in (1, 2, 4, 5):
        chances = [statistics.fmean(map(max, itertools.combinations(g, k))) for g in groups]
        error = statistics.stdev(chances) / len(chances) ** 0.5
        assert error and f"pass@{k} {statistics.fmean(chances):.3f} ± {error:.3f}" in said


def test_an_adapter_is_not_rounded_into_16_bit_weights(train, monkeypatch):
    folder, seen, real = train("sft", use_peft=True), [], sample_script.generate
    monkeypatch.setattr(
        sample_script, "generate", lambda *a, **k: seen.append(a[0]) or real(*a, **k)
    )
    flags = ["--prompt", "hello", "--torch_dtype", "bfloat16", "--max_new_tokens", 2]
    running.call("sample", ["--model_name", folder, *flags])
    assert any(isinstance(layer, LoRA) for layer in seen[0].modules())
