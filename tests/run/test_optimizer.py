import copy
import math
import os

import pytest
import torch
import transformers as hf

from rlhf import losses
from rlhf.flags.groups import OptimizerFlags
from rlhf.messages import UserError
from rlhf.run.optimizer import Optimizer, lr_factor
from tests import running
from tests.test_model import policy_from


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
def test_schedules_match_transformers(kind):
    name = kind + "_with_warmup" * (kind == "constant")
    schedule = hf.get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), 3, 10).lr_lambdas[0]
    args = OptimizerFlags(lr_scheduler_type=kind, warmup_steps=3)
    assert [lr_factor(args, s + 1, 10) for s in range(10)] == pytest.approx(
        [schedule(s) for s in range(10)]
    )


@pytest.mark.parametrize("limit", [0, 0.5, 100])
def test_steps_match_plain_clipping_and_adamw(limit):
    torch.manual_seed(0)
    ours = torch.nn.Linear(3, 2, bias=False)
    plain = copy.deepcopy(ours)
    optimizer = Optimizer(
        ours, OptimizerFlags(learning_rate=0.1, weight_decay=0.1, max_grad_norm=limit)
    )
    adamw = torch.optim.AdamW(plain.parameters(), lr=0.1, weight_decay=0.1)
    for x in torch.randn(5, 3) * torch.tensor([[9], [0.1], [3], [0.2], [20]]):
        for model in (ours, plain):
            model(x).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), limit or math.inf)
        assert optimizer.clip_grad_norm() == pytest.approx(norm.item(), rel=1e-4)
        optimizer.step_if_finite(0.0)
        adamw.step()
        adamw.zero_grad()
    torch.testing.assert_close(ours.weight, plain.weight)


def test_small_steps_add_up_in_bf16_mode(saved, tmp_path):
    hf.AutoModelForCausalLM.from_pretrained(saved()).bfloat16().save_pretrained(tmp_path)
    hf.AutoTokenizer.from_pretrained(saved()).save_pretrained(tmp_path)
    policy = policy_from(str(tmp_path), "bfloat16")
    weight = policy.net.transformer.h[0].mlp.c_fc.weight
    weight.data.fill_(1.0)
    optimizer = Optimizer(policy, OptimizerFlags(learning_rate=1e-6))
    for _ in range(100):
        weight.sum().backward()
        optimizer.clip_grad_norm()
        optimizer.step_if_finite(0.0)
    assert 1 - weight.mean().item() == pytest.approx(1e-4, rel=0.05)


def test_a_series_of_bad_steps_stops_the_run_and_none_reaches_the_weights():
    model = torch.nn.Linear(1, 1)
    before, optimizer = copy.deepcopy(model.state_dict()), Optimizer(model, OptimizerFlags())
    with pytest.raises(UserError, match="10 updates in a row.*--learning_rate"):
        for x, loss in [(math.inf, 0.0), (1.0, math.nan)] * 5:
            model(torch.tensor([x])).backward()
            optimizer.clip_grad_norm()
            optimizer.step_if_finite(loss)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def poison_step_2_on_rank_1():
    loss, calls = losses.sft_loss, []

    def sft_loss(logp, n_tokens):
        calls.extend([1] * logp.requires_grad)
        return loss(logp, n_tokens) * (
            math.nan if len(calls) == 2 and logp.requires_grad and os.environ["RANK"] == "1" else 1
        )

    losses.sft_loss = sft_loss


def test_all_ranks_skip_a_step_that_is_bad_on_one(train):
    folder = train("sft", ranks=2, patch=poison_step_2_on_rank_1)
    rows = running.steps(folder)
    assert [(row["skipped_steps"], row["loss"] is None) for row in rows] == [
        (0, False),
        (1, True),
        (1, False),
    ]
    assert all(x.isfinite().all() for x in running.weights(folder).values())
