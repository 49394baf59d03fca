"""The heads that PPO and ILQL put on the language model's last hidden state."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.logprobs import fused_logprobs, plain_logprobs


class ValueHead(nn.Linear):
    """PPO's v(s). It starts at random: a head of zeros sends the backbone no gradient at first."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, 1)

    def forward(self, hidden: Tensor, actions: Tensor | None = None) -> Tensor:
        # Multiply and sum, since autocast would round a matrix product to bf16.
        return (hidden * self.weight).sum(-1) + self.bias  # [N]


class MLP(nn.Module):
    def __init__(self, hidden_size: int, out_size: int) -> None:
        super().__init__()
        self.inner = nn.Linear(hidden_size, 2 * hidden_size)
        self.out = nn.Linear(2 * hidden_size, out_size)

    def features(self, hidden: Tensor) -> Tensor:
        return self.inner(hidden).relu()

    def forward(self, hidden: Tensor) -> Tensor:
        return self.out(self.features(hidden))

    def pick(self, hidden: Tensor, index: Tensor) -> Tensor:
        """One output for each row, [N], in fp32. It needs only those rows of the weight."""
        return (self.features(hidden) * self.out.weight[index]).sum(-1) + self.out.bias[index]


class ILQLValues(NamedTuple):
    q: Tensor  # [K, N] of the action taken
    q_logsumexp: Tensor  # [K, N] over all actions
    target_q: Tensor  # [N]
    v: Tensor  # [N]


class ILQLHeads(nn.Module):
    """V, one or two Q heads as wide as the vocabulary, and their slowly following targets."""

    def __init__(self, hidden_size: int, vocab_size: int, two_qs: bool, fused: bool = True) -> None:
        super().__init__()
        self.v = MLP(hidden_size, 1)
        n_heads = 2 if two_qs else 1
        self.q: Any = nn.ModuleList(MLP(hidden_size, vocab_size) for _ in range(n_heads))
        self.target_q: Any = copy.deepcopy(self.q).requires_grad_(False)
        self.logprobs = fused_logprobs if fused else plain_logprobs

    def forward(self, hidden: Tensor, actions: Tensor) -> ILQLValues:
        qs = [self.logprobs(q.features(hidden), q.out.weight, q.out.bias, actions) for q in self.q]
        targets = torch.stack([target.pick(hidden.detach(), actions) for target in self.target_q])
        return ILQLValues(
            q=torch.stack([q.picked for q in qs]),
            q_logsumexp=torch.stack([q.logsumexp for q in qs]),
            target_q=targets.amin(0),  # the smaller of two estimates resists over-estimation
            v=self.v.pick(hidden, torch.zeros_like(actions)),  # its only output, in fp32
        )

    @torch.no_grad()
    def sync_targets(self, alpha: float) -> None:
        """Polyak averaging: θ̄ ← α·θ + (1 − α)·θ̄."""
        for target, online in zip(self.target_q.parameters(), self.q.parameters(), strict=True):
            target.lerp_(online, alpha)

    @property
    def read_in_decoding(self) -> list[nn.Module]:
        """The layers that `steer` runs, which a loaded policy's sampler casts only once."""
        return [self.target_q, self.v]

    def steer(self, logits: Tensor, hidden: Tensor, beta: float) -> Tensor:
        """Decoding: log π + β·(Q̄ − V) for every next token, [B, V]."""
        target_q = torch.stack([target(hidden) for target in self.target_q]).amin(0)
        return logits.log_softmax(-1) + beta * (target_q.to(logits.dtype) - self.v(hidden))
