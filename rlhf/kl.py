"""The KL from π_ref, controllers for its coefficient, and early stopping."""

from dataclasses import dataclass

from torch import Tensor


def exact_kl(logits: Tensor, ref_logits: Tensor) -> Tensor:
    """KL(π ‖ π_ref) at each token, [N, V] → [N]. log π − log π_ref is one noisy sample of it."""
    logp = logits.log_softmax(1)
    log_ratio = (logp - ref_logits.log_softmax(1)).nan_to_num()  # a masked token gives −∞ + ∞
    return (logp.exp() * log_ratio).sum(1)


@dataclass
class FixedKLController:
    coef: float

    def update(self, kl: float, batch_size: int) -> None:
        """The coefficient stays as it is."""


@dataclass
class AdaptiveKLController:
    """Ziegler et al. 2019, section 2.2: adjust the coefficient until the KL meets its target.

    As in OpenAI's code, the paper's gain K_β is batch_size / horizon.
    """

    coef: float
    target: float
    horizon: float

    def update(self, kl: float, batch_size: int) -> None:
        """`kl` is summed over each answer's tokens, then averaged over the batch."""
        error = min(max(kl / self.target - 1, -0.2), 0.2)
        # With a batch far longer than the horizon, the paper's factor would turn negative.
        self.coef *= max(1 + error * batch_size / self.horizon, 0.5)


class DampedKLController:
    """Ziegler's rule at 5% a step, times KL / target: PI control, as in Stooke et al. 2020.

    To reach its target within a short run, Ziegler's rule must move fast. The policy lags behind,
    so the KL then swings around the target. The second factor answers an error at once.
    """

    def __init__(self, coef: float, target: float) -> None:
        self.coef, self.target = coef, target
        self.base, self.floor = 2 * coef, coef / 5  # a slow start must not bring it near 0

    def update(self, kl: float, batch_size: int) -> None:
        if not batch_size:
            return
        error = min(max(kl / self.target - 1, -0.2), 0.2)
        self.base = max(self.base * (1 + error / 4), self.floor)
        self.coef = self.base * min(max(kl / self.target, 0.5), 4.0)


def kl_controller(
    coef: float, adapts: bool | None, target: float, horizon: float | None
) -> FixedKLController | AdaptiveKLController | DampedKLController:
    if not adapts:
        return FixedKLController(coef)
    if horizon:
        return AdaptiveKLController(coef, target, horizon)
    return DampedKLController(coef, target)


def moved_too_far(policy_kl: float, target_kl: float) -> bool:
    """TRL's early stopping rule. `policy_kl` is the mean over tokens of log π_old − log π."""
    return policy_kl > 1.5 * target_kl
