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
        """The sums over all ranks, to which a rank that never added a name gives 0."""
        device = next((x.device for x in self.sums.values() if not x.is_cpu), "cpu")
        sums = [x.to(device) for x in self.sums.values()]
        values = torch.stack(sums).tolist() if sums else []  # one wait for the device, not many
        totals: dict[str, float] = {}
        for shares in gather(dict(zip(self.sums, values, strict=True))):
            for name, share in shares.items():
                totals[name] = totals.get(name, 0) + share
        return totals


def mean_of(rows: list[dict[str, float]]) -> dict[str, float]:
    """Each name's mean over the rows that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row[name] for row in rows if name in row] for name in names}
    return {name: sum(column) / len(column) for name, column in columns.items()}


def mean_over_tokens(rows: list[dict[str, float]], name: str) -> float:
    """From each row's mean over its own tokens."""
    return sum(row[name] * row["tokens"] for row in rows) / sum(row["tokens"] for row in rows)
