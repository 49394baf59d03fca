"""Nothing is lost to an error, and nothing is resumed that has changed."""

import json
import os
import random
import shutil

import numpy as np
import pytest
import torch

from rlhf.messages import UserError
from rlhf.run.saving.state import decode, encode, load_into, state_of
from tests import running, tiny

REWARD = """import os
from tests import tiny
calls = []
def reward(prompts, completions, **_):
    calls.append(1)
    is_due = len(calls) == {call} and os.environ.get("RANK", "1") == "1"
    if is_due and not os.path.exists(__file__ + ".failed"):
        open(__file__ + ".failed", "w").close()
        raise ConnectionError("the judge is offline")
    return tiny.reward(prompts, completions)
"""


def reward_that_fails(tmp_path, call):
    """It fails once, at this call of a run."""
    path = tmp_path / f"reward_{len(os.listdir(tmp_path))}.py"
    path.write_text(REWARD.format(call=call), encoding="utf-8")
    return f"{path}:reward"


@pytest.mark.parametrize("script, call, finished", [("sft", 2, 3), ("ppo", 4, 2), ("ppo", 5, 3)])
def test_finished_steps_survive_a_failing_reward(train, tmp_path, script, call, finished):
    out, flags = tmp_path / "out", {"reward_fn": reward_that_fails(tmp_path, call)}
    with pytest.raises(ConnectionError):
        train(script, out, **flags)
    assert [path.name for path in out.glob("checkpoint-*")] == [f"checkpoint-{finished}"]
    assert (out / "config.json").exists() == (finished == 3)
    running.assert_identical(train(script, out, resume=True, **flags), train(script, **flags))


def test_a_reward_that_fails_on_one_rank_lets_all_save(argv, train, tmp_path):
    out, spec = tmp_path / "out", reward_that_fails(tmp_path, 4)
    flags = {"reward_fn": spec, "shard_optimizer": True}
    ranks = running.Ranks("ppo", argv("ppo", out, **flags), 2, tmp_path / "log")
    assert ranks.wait() == [1, 1] and "the judge is offline" in ranks.output
    assert "saved 2 finished steps" in ranks.output
    with open(spec.rpartition(":")[0], "w", encoding="utf-8") as file:
        file.write(REWARD.format(call=0))
    again = running.Ranks("ppo", argv("ppo", out, resume=True, **flags), 2, tmp_path / "again")
    assert "the file of --reward_fn has changed" in again.succeed().output
    running.assert_identical(out, train("ppo", ranks=2, **flags))


def test_finished_steps_survive_any_error_in_a_script_and_its_mending(argv, train, tmp_path):
    error = ("data.examples(step)", "[1 / (3 - step), data.examples(step)][1]")
    own_flags = ("    data = load", "    args = __import__('copy').copy(args)\n    data = load")
    script = running.edited("sft", tmp_path, error, own_flags)
    ranks = running.Ranks(script, argv(script, tmp_path / "out"), 1, tmp_path / "log")
    assert ranks.wait() == [1] and "ZeroDivisionError" in ranks.output
    words = argv("sft", tmp_path / "out", resume=True)
    output = running.Ranks("sft", words, 1, tmp_path / "again").succeed().output
    assert "the script has changed" in output and "out/checkpoint-2" in output
    running.assert_identical(tmp_path / "out", train("sft"))


@pytest.mark.parametrize("failing", ["01", "1"])
def test_ranks_save_if_all_fail_and_do_not_hang_if_one_does(argv, train, tmp_path, failing):
    error = f"1 / (step < 3 or os.environ['RANK'] not in '{failing}')"
    edit = ("data.examples(step)", f"[{error}, data.examples(step)][1]")
    script = running.edited("sft", tmp_path, edit, ("import math", "import math, os"))
    out, flags = tmp_path / "out", {"shard_optimizer": True}
    ranks = running.Ranks(script, argv(script, out, **flags), 2, tmp_path / "log")
    assert ranks.wait() == [1, 1] and "ZeroDivisionError" in ranks.output
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-2"] * (failing == "01")
    resumed = train("sft", out, ranks=2, resume=True, **flags)
    running.assert_identical(resumed, train("sft", ranks=2, **flags))


@pytest.mark.parametrize("call", [1, 2])  # in the first evaluation, and in the first step
def test_an_overwritten_result_stays_until_a_step_is_taken(train, tmp_path, call):
    folder = train("ppo", save_steps=3)
    before = {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}
    with pytest.raises(ConnectionError):
        train("ppo", folder, overwrite_output_dir=True, reward_fn=reward_that_fails(tmp_path, call))
    after = {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}
    assert before == {path: x for path, x in after.items() if path.name != ".replacing"}
    train("ppo", folder, overwrite_output_dir=True, seed=1, save_steps=0)
    running.assert_identical(folder, train("ppo", seed=1))
    assert not list(folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    "script, flag, labels",
    [
        ("ppo", "model_name_or_path", None),
        ("ppo", "reward_model_name_or_path", ("score",)),
        ("distill", "teacher_name_or_path", None),
    ],
)
def test_a_replaced_model_is_refused(train, tmp_path, script, flag, labels):
    model = tiny.save(tmp_path / "model", labels=labels)
    folder = train(script, save_steps=3, **{flag: model})
    net = tiny.model("gpt2", len(tiny.tokenizer()), labels)
    (net.score if labels else net.transformer.ln_f).weight.data += 1e-3
    net.save_pretrained(model)
    with pytest.raises(UserError, match=f"--{flag} names has other weights"):
        train(script, folder, resume=True, max_steps=4, **{flag: model})
    tiny.save(model, labels=labels)  # new files, with the old weights
    assert len(running.steps(train(script, folder, resume=True, max_steps=4, **{flag: model}))) == 4


def test_another_script_on_the_same_data_is_refused_and_a_renamed_one_is_not(train, tmp_path):
    flags = {"beta": 0.1, "lr_scheduler_type": "constant"}
    folder = train("dpo", save_steps=3, **flags)
    with pytest.raises(UserError, match="not made by this script"):
        train("orpo", folder, resume=True, **flags)
    renamed = shutil.copy(running.ROOT / "examples/train_dpo.py", tmp_path / "mine.py")
    assert len(running.steps(train(renamed, folder, resume=True, max_steps=4, **flags))) == 4


@pytest.mark.parametrize("kind", [random.Random, np.random.RandomState])
def test_a_random_generator_goes_on_where_it_was(kind):
    rng, restored, tensors = kind(0), kind(0), {}
    rng.random()
    stored = json.dumps(encode(state_of(rng), "rng", tensors))
    load_into(restored, decode(json.loads(stored), tensors.get))
    assert restored.random() == rng.random()


def test_a_restored_dict_loses_what_the_run_had_removed():
    load_into(pending := {"a": 1, "b": 2}, {"b": 3})
    assert pending == {"b": 3}


def test_a_state_comes_back_with_its_types():
    plain = {"a": [1, (2.5, None)], "by_id": {3: "x", (1, 2): True}, "$tensor": float("inf")}
    state = plain | {"t": [torch.arange(3), torch.ones(())], "n": np.eye(2), "f": np.float32(2)}
    tensors = {}
    back = decode(json.loads(json.dumps(encode(state, "it", tensors))), tensors.get)
    torch.testing.assert_close(back.pop("t"), state["t"])
    assert (back.pop("n") == np.eye(2)).all() and back == plain | {"f": 2}
