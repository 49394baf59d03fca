"""From samples and their scores to what RL learns from: token rewards, advantages, minibatches.

Tensors are flat, [N], over the answer tokens of all rollouts; `lengths` says where each ends.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from rlhf.attention import to_device
from rlhf.batch import Batch, Example


@dataclass
class RewardScale:
    """The mean and the spread of all scores so far, which free PPO from the reward's units."""

    count: int = 0
    mean: float = 0.0
    spread: float = 1.0  # the standard deviation; 0 for as long as all scores have tied

    def update(self, scores: Tensor) -> None:
        """Welford's running mean and variance."""
        for score in scores.tolist():
            squares, error = self.count * self.spread**2, score - self.mean
            self.count += 1
            self.mean += error / self.count
            self.spread = ((squares + error * (score - self.mean)) / self.count) ** 0.5


def unfinished_penalty(
    scores: Tensor, ended: Tensor, size: float | None, is_chat: bool, *, whitened: bool = False
) -> Tensor:
    """The cost of running out of room. A chat's answer should end, and a plain text need not.

    By default it is the scores' spread. But if each group is then `whitened`, any fixed cost gives
    a quick guess a full advantage in a group that is all wrong. So there it is half of the answer's
    lead over the worst score.
    """
    if size is None and is_chat and len(scores):
        default = (scores - scores.min()) / 2 if whitened else scores.std(correction=0)
        return torch.where(ended.bool(), 0.0, default)
    return torch.where(ended.bool(), 0.0, size or 0.0)


def token_rewards(log_ratio: Tensor, scores: Tensor, lengths: list[int], kl_coef: float) -> Tensor:
    """Every token pays for leaving the reference; an answer's last token earns its score."""
    sizes = torch.tensor(lengths, dtype=torch.long, device=scores.device)
    last, has_tokens = sizes.cumsum(0) - 1, sizes > 0  # an empty answer has no token to credit
    return (-kl_coef * log_ratio).index_add(0, last[has_tokens], scores[has_tokens])


def episode_rewards(batch: Batch, mean: float, std: float) -> Tensor:
    """ILQL's: an episode's last token earns its standardised reward, and the others nothing."""
    return torch.where(batch.is_last, (batch.rewards[batch.seq] - mean) / (std + 2.2e-16), 0.0)


def gae(rewards: Tensor, values: Tensor, lengths: list[int], gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2015, arXiv 1506.02438)."""
    advantages: list[float] = []
    for r, v in zip(rewards.split(lengths), values.split(lengths), strict=True):
        backwards, advantage, next_value = [], 0.0, 0.0  # nothing follows the last token
        for reward, value in zip(reversed(r.tolist()), reversed(v.tolist()), strict=True):
            delta = reward + gamma * next_value - value
            advantage = delta + gamma * lam * advantage
            backwards.append(advantage)
            next_value = value
        advantages += reversed(backwards)
    return rewards.new_tensor(advantages)


def whiten(x: Tensor) -> Tensor:
    """Shift to mean 0 and scale to variance 1. A single value becomes 0."""
    centred = x.double() - x.double().mean()  # in fp32, equal values would leave rounding noise
    variance = centred.square().sum() / max(len(x) - 1, 1)
    return (centred / torch.sqrt(variance + 1e-8)).to(x.dtype)


def kl_and_entropy(logp: Tensor, ref_logp: Tensor, n_rollouts: int) -> dict[str, Tensor]:
    """As sums over an answer, averaged over the answers."""
    return {
        "objective/kl": (logp - ref_logp).sum() / n_rollouts,
        "objective/entropy": -logp.sum() / n_rollouts,
    }


def rollout_stats(
    scores: Tensor, logp: Tensor | None, ref_logp: Tensor | None, n_tokens: int = 0
) -> dict[str, float]:
    """A step's rollouts in figures. The KL and the entropy need both log-probs."""
    n, n_tokens = len(scores), n_tokens if ref_logp is None else len(ref_logp)
    if not n:
        return {"tokens": 0}
    of_policy = {} if logp is None or ref_logp is None else kl_and_entropy(logp, ref_logp, n)
    return {
        "env/reward_mean": scores.mean().item(),
        "env/reward_std": scores.std().item() if n > 1 else 0.0,
        **{name: x.item() for name, x in of_policy.items()},
        "response_length": n_tokens / n,
        "tokens": n_tokens,
    }


class RolloutBuffer:
    """Rollouts, with named [N] tensors over their answers. Every rank holds it all, on the CPU."""

    def __init__(self, examples: list[Example], **tensors: Tensor | None) -> None:
        self.examples = examples
        self.tensors = {name: x for name, x in tensors.items() if x is not None}
        lengths = [example.n_answer_tokens for example in examples]
        self.tokens = dict(zip(examples, torch.arange(sum(lengths)).split(lengths), strict=True))

    def minibatches(self, size: int, seed: list[int], group_size: int = 1) -> list[list[Example]]:
        """One shuffled pass, in which the rollouts of a group stay side by side."""
        starts = np.random.RandomState(seed).permutation(range(0, len(self.examples), group_size))
        shuffled = [example for i in starts for example in self.examples[i : i + group_size]]
        return [shuffled[start : start + size] for start in range(0, len(shuffled), size)]

    def at(self, batch: Batch) -> SimpleNamespace:
        """The tensors' entries for this batch's tokens, on its device."""
        own = [self.tokens[example] for example in batch.examples]
        tokens, device = torch.cat(own or [torch.arange(0)]), batch.targets.device
        entries = {name: x[tokens] for name, x in self.tensors.items()}
        return SimpleNamespace(**{k: to_device(x, device, x.dtype) for k, x in entries.items()})

    def explained_variance(self, squared_error: float) -> float:
        """Of the returns: 1 for a perfect value head, and 0 for one no better than a constant."""
        returns = self.tensors["returns"]
        variance = returns.var().item() if len(returns) > 1 else 0.0
        return 1 - squared_error / variance if variance else 0.0
