import pytest
import torch

from rlhf.kl import AdaptiveKLController, FixedKLController, moved_too_far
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
