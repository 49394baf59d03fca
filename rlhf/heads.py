"""The heads that PPO and ILQL put on the language model's last hidden state."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.logprobs import fused_logprobs, plain_logprobs
from rlhf.lora import LoRA


class ValueHead(nn.Linear):
    """PPO's v(s), for the state before each scored token. Only ILQL's heads use `actions`.

    It starts at zero, since a random head's values can be far larger than the rewards.
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, 1)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, hidden: Tensor, actions: Tensor | None = None) -> Tensor:
        # Multiply and sum, since autocast would round a matrix product to bf16.
        return (hidden * self.weight).sum(-1) + self.bias  # [N]


class MLP(nn.Module):
    def __init__(self, hidden_size: int, out_size: int, width: int | None = None) -> None:
        super().__init__()
        self.inner = nn.Linear(hidden_size, width or 2 * hidden_size)
        self.out = nn.Linear(self.inner.out_features, out_size)

    def features(self, hidden: Tensor) -> Tensor:
        return self.inner(hidden).relu()

    def forward(self, hidden: Tensor) -> Tensor:
        return self.out(self.features(hidden))

    def pick(self, hidden: Tensor, index: Tensor) -> Tensor:
        """One output for each row, [N], in fp32. It needs only those rows of the weight."""
        return (self.features(hidden) * self.out.weight[index]).sum(-1) + self.out.bias[index]


class SharedQ(MLP):
    """Q(s, a) = b(s) + g(s)·E[a], where b and g are the MLP's outputs.

    E is the language model's output embedding, standardised, and gets no gradient from here. Tokens
    of like meaning have like rows in it, so what is learnt about "good" carries over to "superb".

    If `dueling` (Wang et al. 2016, arXiv 1511.06581), E is centred on the row that the model
    expects at s. Then g learns only where the model had a choice, and a token earns nothing for
    standing in the answers to easy prompts.
    """

    def __init__(self, lm_head: Any, width: int | None, dueling: bool) -> None:
        hidden_size = lm_head.weight.shape[1]
        super().__init__(hidden_size, hidden_size + 1, width)
        self.lm_head = (lm_head,)  # in a tuple, so that it is not trained or saved as part of this
        std, mean = torch.std_mean(lm_head.weight.detach().to(self.out.weight.dtype), dim=0)
        self.mean = None if dueling else nn.Buffer(mean)
        self.scale = nn.Buffer(1 / (std * math.sqrt(hidden_size)).clamp(min=1e-6))

    @torch.no_grad()
    def center(self, hidden: Tensor) -> Tensor:
        """The mean row of W, [H]; or, if dueling, Σ π(a | s)·W[a], [N, H], with the head's π."""
        if self.mean is not None:
            return self.mean
        [head], weight = self.lm_head, self.embedding()
        probs = (head(part).softmax(-1) for part in hidden.to(head.weight.dtype).split(256))
        return torch.cat([p.to(weight.dtype) @ weight for p in probs])

    def embedding(self) -> Tensor:
        """W [V, H], of which E is (W − center)·scale."""
        [head] = self.lm_head
        return head.merged_weight() if isinstance(head, LoRA) else head.weight.detach()

    def coefficients(self, hidden: Tensor, center: Tensor | None) -> tuple[Tensor, Tensor]:
        """x [N, H] and c [N], in fp32, such that Q(s, a) = x·W[a] + c."""
        out = super().forward(hidden).to(self.scale.dtype)
        x = out[:, :-1] * self.scale
        center = self.center(hidden) if center is None else center
        return x, out[:, -1] - (x * center).sum(-1)

    def forward(self, hidden: Tensor) -> Tensor:
        (x, c), [head] = self.coefficients(hidden, None), self.lm_head
        products = head(x.to(head.weight.dtype))  # x·W for every token, plus any bias
        return products + c[:, None] - (0 if head.bias is None else head.bias)

    def pick(self, hidden: Tensor, index: Tensor, center: Tensor | None = None) -> Tensor:
        x, c = self.coefficients(hidden, center)
        return (x * self.embedding()[index]).sum(-1) + c


class ILQLValues(NamedTuple):
    q: Tensor  # [K, N] of the action taken
    q_logsumexp: Tensor | None  # [K, N] over all actions, unless the heads were made without CQL
    target_q: Tensor  # [N]
    v: Tensor  # [N]


class ILQLHeads(nn.Module):
    """V, one or two Q heads, and their slowly following targets.

    A Q head is the paper's table, with a row for each token; or, given `lm_head`, a `SharedQ`.
    """

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        two_qs: bool,
        fused: bool = True,
        *,
        width: int | None = None,  # of each MLP's inner layer; if unset, 2·hidden_size
        lm_head: nn.Module | None = None,
        dueling: bool = False,  # of a shared head
        cql: bool = True,  # without it, a shared head needs no logsumexp
    ) -> None:
        super().__init__()
        self.v = MLP(hidden_size, 1, width)
        self.q: Any = nn.ModuleList(
            SharedQ(lm_head, width, dueling) if lm_head else MLP(hidden_size, vocab_size, width)
            for _ in range(2 if two_qs else 1)
        )
        if lm_head:  # all values start at 0, so that nothing is steered by noise
            for head in (self.v, *self.q):
                nn.init.zeros_(head.out.weight)
                nn.init.zeros_(head.out.bias)
        # The second argument makes the copies use the same `lm_head`.
        self.target_q: Any = copy.deepcopy(self.q, {id(lm_head): lm_head}).requires_grad_(False)
        self.logprobs, self.cql = fused_logprobs if fused else plain_logprobs, cql
        self.dueling = dueling and lm_head is not None

    def q_values(
        self, q: MLP, hidden: Tensor, actions: Tensor, center: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Q(s, a) and logsumexp Q(s, ·). Either kind of head ends in a vocabulary-wide Linear."""
        if not isinstance(q, SharedQ):
            return self.logprobs(q.features(hidden), q.out.weight, q.out.bias, actions)[:2]
        if not self.cql:
            return q.pick(hidden, actions, center), None
        x, c = q.coefficients(hidden, center)
        picked, logsumexp, _ = self.logprobs(x, q.embedding(), None, actions)
        return picked + c, logsumexp + c

    def forward(self, hidden: Tensor, actions: Tensor) -> ILQLValues:
        # A dueling head's centre takes a pass over the vocabulary, so all the heads share one.
        shared = {"center": self.q[0].center(hidden)} if isinstance(self.q[0], SharedQ) else {}
        values = [self.q_values(q, hidden, actions, **shared) for q in self.q]
        qs, logsumexps = zip(*values, strict=True)
        targets = torch.stack([q.pick(hidden.detach(), actions, **shared) for q in self.target_q])
        return ILQLValues(
            q=torch.stack(qs),
            q_logsumexp=None if logsumexps[0] is None else torch.stack(logsumexps),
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
        """Decoding: log π + β·(Q̄ − V) for every next token, [B, V].

        A dueling head has learnt only where the model had a choice, and elsewhere its Q of other
        tokens is a guess. So its β is multiplied by the model's doubt, the entropy of π.
        """
        target_q = torch.stack([target(hidden) for target in self.target_q]).amin(0)
        logp = logits.log_softmax(-1)
        doubt = torch.special.entr(logp.exp()).sum(-1, keepdim=True) if self.dueling else 1
        return logp + beta * doubt * (target_q.to(logits.dtype) - self.v(hidden))
