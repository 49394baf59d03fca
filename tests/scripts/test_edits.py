"""The edits that a researcher makes to a script are right, or are refused with the cause."""

import json
import pickle

import pytest
import torch
import transformers as hf

from rlhf.messages import UserError
from rlhf.run.process import guards
from tests import running
from tests.run.test_distributed import assert_same_run
from tests.run.test_optimizer import assert_trains_as_plain

ADAMW = "torch.optim.AdamW(groups, args.learning_rate, betas, fused=True)"
NEXT_STEP = "        examples = data.examples(step)"


@pytest.fixture
def edited(tmp_path):
    return lambda script, *edits: running.edited(script, tmp_path, *edits)


@pytest.fixture
def refusal(argv, tmp_path):
    """What two ranks print as they stop, having saved nothing."""

    def run(script, **flags):
        ranks = running.Ranks(script, argv(script, tmp_path / "out", **flags), 2, tmp_path / "log")
        assert ranks.wait() == [1, 1] and "Traceback" not in ranks.output, ranks.output
        assert not list(tmp_path.glob("out/**/config.json"))
        return ranks.output

    return run


def assert_resumes_exactly(train, script, ranks=0, **flags):
    whole = train(script, ranks=ranks, max_steps=4, **flags)
    half = train(script, ranks=ranks, max_steps=2, save_steps=2, **flags)
    train(script, half, ranks=ranks, max_steps=4, resume=True, **flags)
    torch.testing.assert_close(running.weights(half), running.weights(whole), rtol=0, atol=0)
    return whole


def test_two_loops_in_one_update_count_once_each(train, edited):
    twice = edited("sft", ("for batch in batches:", "for batch in 2 * batches:"))
    once, two_ranks = train("sft"), train(twice, ranks=2, micro_batch_tokens=20)
    assert running.steps(two_ranks)[0]["grad_norm"] == pytest.approx(
        2 * running.steps(once)[0]["grad_norm"], rel=1e-5
    )
    assert_same_run(two_ranks, train(twice))


def test_a_second_loop_may_leave_the_value_head_out(train, edited):
    ptx = """for batch in micro_batches(policy, minibatch[:1], 10**6):
                scaler.scale(-model(batch).logp.sum() / 9 * world_size()).backward()
            totals = metrics.total()
"""
    script = edited("ppo", ("totals = metrics.total()\n", ptx))
    assert_same_run(train(script, ranks=2), train(script))


def test_sgd_is_clipped_and_a_head_keeps_its_own_learning_rate(train, edited, saved, tmp_path):
    def sgd(net):
        head = {"params": net.lm_head.parameters(), "lr": 0.01}
        return torch.optim.SGD([{"params": net.model.parameters()}, head], 0.1, momentum=0.9)

    groups = "[{'params': policy.net.model.parameters()}, "
    groups += "{'params': policy.net.lm_head.parameters(), 'lr': 0.01}]"
    script = edited("sft", (ADAMW, f"torch.optim.SGD({groups}, 0.1, momentum=0.9)"))
    assert_trains_as_plain(train, tmp_path, script, saved("llama"), sgd, 0.5)
    assert_resumes_exactly(train, script, ranks=2, model=saved("llama"), shard_optimizer=True)


def test_muon_beside_adamw_resumes_but_not_from_adamws_state(train, edited, capsys):
    muon = (ADAMW, "torch.optim.Muon(groups[:1], args.learning_rate)")
    script = edited(
        "sft",
        muon,
        ("scaler=scaler", "scaler=scaler, adamw=(adamw := torch.optim.AdamW(groups[1:]))"),
        ("optimizer.step()", "optimizer.step(); adamw.step(); adamw.zero_grad()"),
    )
    assert_resumes_exactly(train, script)
    assert "no optimizer trains" not in capsys.readouterr().err
    train(edited("sft", muon))
    assert capsys.readouterr().err.count("no optimizer trains") == 1
    with pytest.raises(UserError, match="it was AdamW, and is now Muon"):
        train(script, train("sft", save_steps=3), resume=True, max_steps=4)


@pytest.mark.parametrize("sharded", [False, True])
def test_going_round_ddp_stops_the_run(edited, refusal, sharded):
    output = refusal(edited("sft", ("model(batch)", "policy(batch)")), shard_optimizer=sharded)
    assert "the ranks hold different" in output and "call the wrapper" in output


def test_the_ranks_compare_a_few_values_and_do_not_send_whole_weights(train, monkeypatch):
    sent = []
    monkeypatch.setattr(guards, "gather", lambda x: sent.append(len(pickle.dumps(x))) or [x])
    size = (train("sft") / "model.safetensors").stat().st_size
    assert sent and max(sent) < size / 4


def with_an_unkept_critic(edited):
    critic = """    critic = torch.nn.Linear(1, 1)
    own = torch.optim.AdamW(critic.parameters())
    for step in run.steps():
        (critic(torch.ones(1)) * (-1) ** int(__import__("os").environ.get("RANK", 0))).backward()
        own.step()
        #"""
    return edited("sft", ("    for step in run.steps():", critic))


def test_an_unkept_optimizer_is_reported_and_its_drift_stops_the_run(
    argv, edited, refusal, tmp_path
):
    script = with_an_unkept_critic(edited)
    alone = running.Ranks(script, argv(script, tmp_path / "one"), 1, tmp_path / "one.log").succeed()
    assert alone.output.count("is not in checkpoints") == 1
    assert "which an unkept optimizer trains" in refusal(script)


@pytest.mark.parametrize(
    "edit, message",
    [
        (("scaler=scaler", "scaler=scaler, seen={'ids': {1}}"), "cannot hold seen.ids, a set"),
        (("scaler=scaler", "scaler=scaler, best=0.5"), "float cannot be restored in place"),
        (("scaler=scaler", "rng=torch.Generator()"), "Generator cannot be restored in place"),
        (("scaler=scaler", "own=torch.optim.SGD([torch.zeros(1)])"), "their model too"),
        (("policy=policy, ", ""), "needs the model"),
        (("    run.keep(", "    dict("), "Call run.keep before"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_the_start(train, edited, tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        train(edited("sft", edit), tmp_path / "out")
    assert not list(tmp_path.glob("out/*.jsonl"))


def test_a_second_call_of_the_sampler_draws_new_numbers(train, edited):
    again = ("samples = sampler(prompts", "sampler(prompts, step); samples = sampler(prompts")
    rewards = [
        running.steps(train(script, max_steps=1))[0]["env/reward_mean"]
        for script in ("ppo", edited("ppo", again))
    ]
    assert rewards[0] != rewards[1]
    assert_resumes_exactly(train, edited("ppo", again))


def test_a_model_stops_at_its_turns_end_without_a_sampler(train, edited):
    script = edited(
        "sft",
        ("PolicySampler(args, data, policy), Reward(args, data)", "lambda _: [], lambda _: []"),
    )
    folder = train(script, template_name="chatml")
    end = hf.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>")
    assert end in json.loads((folder / "generation_config.json").read_bytes())["eos_token_id"]


def test_a_metric_that_only_some_ranks_add_keeps_its_name(train, edited):
    line = 'metrics.add({"loss": loss})'
    some = "metrics.add({f'odd/{len(e.sequences[0].ids)}': torch.ones(()) for e in batch.examples})"
    script = edited("sft", (line, f"{some}; {line}"))
    assert_same_run(
        train(script, ranks=2, micro_batch_tokens=1), train(script, micro_batch_tokens=1)
    )


def test_a_run_keeps_tensors_lists_and_tied_modules(train, edited):
    things = """    total, seen = torch.zeros(()), []
    twins = torch.nn.Sequential(*[torch.nn.Linear(1, 1)] * 2)
    run.keep(total=total, seen=seen, twins=twins)
    for step in run.steps():"""
    script = edited(
        "sft",
        ("    for step in run.steps():", things),
        (
            NEXT_STEP,
            f"        total += step; seen.append(step); twins[0].bias.data *= 2\n{NEXT_STEP}",
        ),
        ("run.log(totals)", "run.log({'total': total, 'seen': len(seen), 'bias': twins[1].bias})"),
    )
    rows = running.steps(train(script, train(script, save_steps=3), resume=True, max_steps=4))
    assert (rows[3]["total"], rows[3]["seen"], rows[3]["bias"]) == (10, 4, 8 * rows[0]["bias"])
