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
    floor: float = 0.0  # ours: a slow start must not leave it too small to recover in time

    def update(self, kl: float, batch_size: int) -> None:
        """`kl` is summed over each answer's tokens, then averaged over the batch."""
        error = min(max(kl / self.target - 1, -0.2), 0.2)
        # With a batch far longer than the horizon, the paper's factor would turn negative.
        self.coef *= max(1 + error * batch_size / self.horizon, 0.5)
        self.coef = max(self.coef, self.floor)


@dataclass
class DampedKLController(AdaptiveKLController):
    """Also scales the coefficient by KL / target, as in PI control (Stooke et al. 2020).

    Ziegler's rule only sums past errors. If the policy follows the coefficient with a lag, as
    GRPO's does with one update a step, the KL then swings around its target.
    """

    ratio: float = 0.5  # the last KL / target, within bounds

    def update(self, kl: float, batch_size: int) -> None:
        self.coef /= self.ratio
        super().update(kl, batch_size)
        self.ratio = min(max(kl / self.target, 0.5), 4.0)
        self.coef *= self.ratio


def moved_too_far(policy_kl: float, target_kl: float) -> bool:
    """TRL's early stopping rule. `policy_kl` is the mean over tokens of log π_old − log π."""
    return policy_kl > 1.5 * target_kl
