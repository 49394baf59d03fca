"""Means over micro-batches, ranks and updates."""

import torch
from torch import Tensor

from rlhf.run.distributed import gather


class Metrics:
    """Adds up the shares that micro-batches and ranks have in a step's means."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, shares: dict[str, Tensor]) -> None:
        for name, share in shares.items():
            self.sums[name] = self.sums.get(name, 0) + share.detach().float()

    def total(self) -> dict[str, float]:
        shares = gather(torch.stack(list(self.sums.values())).tolist())  # the step's one wait
        return {name: sum(share[i] for share in shares) for i, name in enumerate(self.sums)}


def mean_of(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}


def mean_over_tokens(rows: list[dict[str, float]], name: str) -> float:
    """From each row's mean over its own tokens."""
    return sum(row[name] * row["tokens"] for row in rows) / sum(row["tokens"] for row in rows)
