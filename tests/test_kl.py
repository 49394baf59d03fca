import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from rlhf.kl import (
    AdaptiveKLController,
    DampedKLController,
    FixedKLController,
    exact_kl,
    moved_too_far,
)
from rlhf.rollout import rollout_stats
from tests import golden


@pytest.mark.parametrize("case", golden.load("kl_controller")["cases"])
def test_controller_golden(case):
    params = case["params"]
    adaptive = AdaptiveKLController(params["init_kl_coef"], params["target"], params["horizon"])
    fixed = FixedKLController(params["init_kl_coef"])
    for kl, expected in zip(case["input"], case["expected"], strict=True):
        adaptive.update(kl, params["batch_size"])
        fixed.update(kl, params["batch_size"])
        golden.check(adaptive.coef, expected)
    assert fixed.coef == params["init_kl_coef"]


def test_early_stop_golden():
    case = golden.load("kl_controller")["early_stop"]
    assert [moved_too_far(kl, case["target_kl"]) for kl in case["input"]] == case["expected"]


def test_the_controller_is_fed_the_kl_of_whole_answers():
    kl = rollout_stats(torch.zeros(8), torch.full((960,), 0.1), torch.zeros(960))["objective/kl"]
    controller = AdaptiveKLController(0.2, 6, 10_000)
    controller.update(kl, 8)
    assert (kl, controller.coef) == pytest.approx((12, 0.200032))


def test_the_coefficient_stays_positive_with_a_batch_far_over_the_horizon():
    controller = AdaptiveKLController(0.2, 6, 10)
    controller.update(0.0, 64)
    assert controller.coef == 0.1


def test_damping_stops_the_swings_of_a_policy_that_lags():
    def late_error(controller):
        """A model of Adam with momentum on a reward of √KL, less the penalty."""
        distance, velocity, errors = 0.0, 0.0, []
        for step in range(200):
            velocity = 0.9 * velocity + 0.1 * (1 - 2 * controller.coef * distance)
            distance += 0.2 * (1 - step / 200) * velocity  # the scripts' linear schedule
            controller.update(distance**2, 64)
            errors.append(abs(distance**2 / controller.target - 1))
        return sum(errors[100:]) / 100

    plain, damped = AdaptiveKLController(0.2, 3, 256), DampedKLController(0.2, 3)  # 5% a step each
    assert late_error(damped) < min(0.2, late_error(plain) / 2)


@pytest.mark.parametrize("seed", range(4))
def test_the_exact_kl_is_torchs_even_beside_a_masked_token(seed):
    torch.manual_seed(seed)
    logits, ref = (3 * torch.randn(2, 5, 7, dtype=torch.float64)).requires_grad_()
    want = kl_divergence(Categorical(logits=logits), Categorical(logits=ref))
    masked = torch.full((5, 1), -torch.inf)
    got = exact_kl(torch.cat([logits, masked], 1), torch.cat([ref, masked], 1))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(kl.sum(), logits) for kl in (got, want)))
