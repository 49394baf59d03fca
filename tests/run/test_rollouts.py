"""rollouts.jsonl, and the notice that rewards give no signal."""

import datetime
import random
import shlex

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models

from rlhf.heads import ILQLHeads
from rlhf.messages import UserError
from rlhf.run.logs.rollout_log import SignalWatch, token_pieces
from tests import running, tiny
from tests.scripts.test_examples import record


def with_byte_fallback():
    """Like Llama 2's: ▁ marks a space, which is dropped at the start, and rare text is bytes."""
    tokens = ["▁", "a", "b", "▁a", *(f"<0x{i:02X}>" for i in range(256))]
    core = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))  # fmt: skip  # noqa: E501
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("make, space", [(tiny.tokenizer, " "), (with_byte_fallback, "▁")])
def test_pieces_join_up_to_the_text_with_no_broken_character(make, space):
    tokenizer, rng = make(), random.Random(0)
    for _ in range(50):
        text = "b" + "".join(rng.choices("ab  é猫🙂\n", k=rng.randint(0, 12)))
        ids = tokenizer.encode(text.replace(" ", space))
        pieces = token_pieces(tokenizer, [], ids)
        assert len(pieces) == len(ids) and "".join(pieces) == text
    ids = tokenizer.encode("b猫")
    assert token_pieces(tokenizer, [], ids) == ["b", "", "", "猫"]
    assert token_pieces(tokenizer, [], ids[:2]) == ["b", "\ufffd"]  # cut off in a character
    assert token_pieces(tokenizer, [], ids[:2] + ids[:1]) == ["b", "\ufffd", "b"]


def logp_under(folder, sample):
    ids = torch.tensor(sample.prompt.ids + sample.completion.ids)
    logits = hf.AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0, :-1]
    return -F.cross_entropy(logits, ids[1:], reduction="none")[len(sample.prompt.ids) - 1 :]


@pytest.mark.parametrize("script", ["ppo", "ppo_critic", "grpo"])
def test_rows_hold_what_the_step_trained_on(train, saved, monkeypatch, script):
    sampled = record(monkeypatch, running.module_of(script).PolicySampler, "__call__")
    buffers = record(monkeypatch, running.module_of(script), "RolloutBuffer")
    folder = train(script, max_steps=2, save_steps=1, num_logged_rollouts=2, num_eval_prompts=0)
    rows, tensors, start = running.rollouts(folder), buffers[1][1].tensors, 0
    assert [row["step"] for row in rows] == [1, 1, 2, 2]
    for row, sample in zip(rows[2:], sampled[2][1], strict=False):
        completion, values = sample.completion, row["per_token"]
        assert (row["prompt"], row["completion"]) == (sample.prompt.text, completion.text)
        assert "".join(row["tokens"]) == tiny.tokenizer().decode(completion.ids)
        assert row["reward"] == pytest.approx(tiny.reward([], [completion.text])[0], abs=1e-6)
        assert row["ended"] == completion.ended
        kl = logp_under(folder / "checkpoint-1", sample) - logp_under(saved(), sample)
        if script != "grpo":  # which meets the reference only in its loss
            assert values["kl"] == pytest.approx(kl.tolist(), abs=1e-4)
            assert row["kl"] == pytest.approx(kl.sum().item(), abs=1e-4) != 0
        for name in ["advantage"] + ["value"] * (script != "grpo"):
            want = tensors[f"{name}s"][start : start + len(kl)]
            assert values[name] == pytest.approx(want.tolist(), rel=1e-5)
        start += len(kl)


def test_ilql_logs_what_steers_each_token_at_each_beta(train, monkeypatch):
    sampled = record(monkeypatch, running.module_of("ilql").PolicySampler, "__call__")
    folder = train("ilql", num_logged_rollouts=2)
    rows, sample = running.rollouts(folder), sampled[-1][1][1]
    want = [(step, beta) for step in (0, 3) for beta in (1, 1, 4, 4)]
    assert [(row["step"], row["beta"]) for row in rows] == want
    net = hf.AutoModelForCausalLM.from_pretrained(folder)
    heads = ILQLHeads(32, net.config.vocab_size, two_qs=True)
    heads.load_state_dict(load_file(folder / "heads.safetensors"))
    ids = torch.tensor(sample.prompt.ids + sample.completion.ids)
    hidden = net.transformer(ids[None]).last_hidden_state[0, len(sample.prompt.ids) - 1 : -1]
    q = torch.minimum(*(head(hidden) for head in heads.target_q))
    want = (q - heads.v(hidden))[range(len(q)), sample.completion.ids]
    assert rows[-1]["per_token"]["q_minus_v"] == pytest.approx(want.tolist(), abs=1e-4)


def test_any_column_is_kept_whatever_the_reward(train, saved, tmp_path):
    odd = {"day": datetime.date(2020, 1, 2), "raw": b"\xff", "deep": {"x": [float("nan")]}}
    odd |= {"half": "\ud800", "long": "x" * 10**5, "id": 7}
    source = f"import datetime\nnan = float('nan')\ndef rows(): return [{odd | {'prompt': 'a'}}]"
    (tmp_path / "odd.py").write_text(source, encoding="utf-8")
    spec, flags = f"{tmp_path}/odd.py:rows", {"max_steps": 1}
    flags["reward_model_name_or_path"] = saved("llama", ("score",))
    want = odd | {"day": "2020-01-02", "raw": "b'\\xff'", "deep": {"x": [None]}}
    want["long"] = "x" * 2000 + "…"
    for folder in (
        train("ppo", data=spec, **flags),
        train("ilql", eval_prompts_file=spec, **flags),
    ):
        assert running.rollouts(folder)[0]["columns"] == want


def test_overwriting_removes_them_and_the_end_says_how_to_see_a_run(train, tmp_path, capsys):
    folder = train("grpo", tmp_path / "it's $(mine)", max_steps=1)
    command = ["python", "-m", "rlhf.report", str(folder), "--output_file", f"{folder}/report.html"]
    assert shlex.split(capsys.readouterr().out.splitlines()[-1]) == command
    assert len(running.rollouts(folder)) == 8  # of 16
    (folder / "report.html").write_text("page", encoding="utf-8")
    train("sft", folder, overwrite_output_dir=True, max_steps=1)
    assert running.rollouts(folder) is None and (folder / "report.html").exists()


def test_a_tensor_that_is_not_one_value_a_token_is_refused(train, tmp_path):
    script = running.edited(
        "grpo", tmp_path, ("advantage=advantages", "advantage=scores.flatten()")
    )
    with pytest.raises(UserError, match=r"advantage of shape \[16\].*answer tokens"):
        train(script)


@pytest.mark.parametrize(
    "steps, group_size, notices",
    [
        ([[0, 0]] * 9 + [[0, 1]] + [[0, 0]] * 9, None, 1),
        ([[0, 0], [0, 0], [0, 1]] * 3, None, 0),
        ([[0, 0, 1, 1]] * 3, 2, 1),
        ([[0, 0, 1, 1]] * 3, None, 0),
        ([[0, 0, 0, 1]] * 3, 2, 0),
        ([[0, 0] * 4 + [0, 1]] * 9, 2, 0),
        ([[0, 0] * 4 + [0, 1]] * 10, 2, 1),
        ([[0, 0] * 3 + [0, 1]] * 20, 2, 0),
        ([[0], [1], [2], [3]], None, 0),
        ([[1]] * 3, None, 1),
        ([[]] * 3, None, 0),
    ],
)
def test_no_signal_is_said_once(capsys, steps, group_size, notices):
    watch = SignalWatch()
    for scores in steps:
        watch.see(scores, group_size)
    assert capsys.readouterr().err.count("no signal") == notices


@pytest.mark.parametrize("scores", [[0] * 4, [1] * 4, [0, 0, 1, 1]])
def test_a_stall_notice_counts_the_tied_groups(capsys, scores):
    watch = SignalWatch()
    for _ in range(3):
        watch.see(scores, 2)
    assert "in 6 of 6 groups" in capsys.readouterr().err


def by_prompt(prompts, completions):
    return [len(prompt) for prompt in prompts]


def test_a_reward_that_ignores_the_answer_gives_grpo_no_signal(train, capsys):
    folder = train("grpo", reward_fn=f"{__file__}:by_prompt", num_logged_rollouts=0, ppo_epochs=1)
    assert running.rollouts(folder) is None
    assert "answers to a prompt got the same reward" in capsys.readouterr().err


def half_tie(prompts, completions):
    return [len(p) % 2 * i for i, p in enumerate(prompts)]


def test_grpo_logs_several_groups_their_ties_and_cut_off_answers(train, monkeypatch, capsys):
    sampled = record(monkeypatch, running.module_of("grpo").PolicySampler, "__call__")
    flags = {"reward_fn": f"{__file__}:half_tie", "stop_sequences": list("abcdefg")}
    folder = train("grpo", max_steps=2, **flags)
    [row, _], samples = running.steps(folder), sampled[1][1]
    logged = [r["completion"] for r in running.rollouts(folder)[:8]]
    assert logged == [s.completion.text for i, s in enumerate(samples) if i % 4 < 2]
    assert row["env/tied_groups"] == sum(len(s.prompt.text) % 2 == 0 for s in samples) / 16
    assert 0 < row["env/cut_off"] == sum(not s.completion.ended for s in samples) / 16 < 1
    capsys.readouterr()
    train("grpo", max_steps=2, max_new_tokens=1)
    assert capsys.readouterr().err.count("answers were cut off") == 1
