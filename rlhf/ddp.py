"""Data parallelism: splitting a batch over ranks, and each rank's part into micro-batches.

torchrun starts the ranks. Every rank knows all of a step's examples, and picks its own. DDP then
averages the gradients, and `gather` exchanges everything else.
"""

import inspect
import os
import re
from collections.abc import Callable, Collection
from itertools import accumulate, chain
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from rlhf import UserError
from rlhf.batch import Batch, Example, count_answer_tokens
from rlhf.model import Backbone

T = TypeVar("T")


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    try:
        dist.all_gather_object(values, value)
    except RuntimeError as error:
        gist = str(error).partition("\n")[0]
        if not re.search("Connection (closed|reset)|Broken pipe|remote process exited", str(error)):
            raise
        raise UserError(f"another rank has stopped: see its message. ({gist})") from None
    return values


class Metrics:
    """Accumulates metrics over micro-batches and ranks."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, shares: dict[str, Tensor]) -> None:
        """Each value is a micro-batch's sum, already divided by a count of the whole update."""
        for name, value in shares.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().float()

    def total(self) -> dict[str, float]:
        """The sums over all ranks. A rank that never added a name contributes 0 to it."""
        device = next((x.device for x in self.sums.values() if not x.is_cpu), "cpu")
        sums = [x.to(device) for x in self.sums.values()]
        values = torch.stack(sums).tolist() if sums else []  # one device sync, not one each
        totals: dict[str, float] = {}
        for of_rank in gather(dict(zip(self.sums, values, strict=True))):
            for name, value in of_rank.items():
                totals[name] = totals.get(name, 0) + value
        return totals


def split(examples: list[Example], max_tokens: int) -> list[list[Example]]:
    """The examples, in parts of at most `max_tokens` tokens including padding."""
    parts: list[list[Example]] = [[]]
    for example in examples:
        lengths = [len(s.ids) for e in [*parts[-1], example] for s in e.sequences]
        if parts[-1] and len(lengths) * max(lengths) > max_tokens:
            parts.append([])
        parts[-1].append(example)
    return parts


def micro_batches(
    model: Backbone, examples: list[Example], max_tokens: int, include_prompt: bool = False
) -> list[Any]:
    """This rank's examples, as batches of at most `max_tokens` each. 0: the model's own budget.

    A longer example gets a batch of its own. A rank with no examples gets one empty batch, so that
    it takes part in the backward pass.
    """
    max_tokens = max_tokens or model.token_budget
    if model.split:  # a loaded model has a version that balances the ranks' loads
        layout = (model.can_pack(examples), model.can_share, include_prompt)
        parts = model.split(examples, max_tokens, *layout)
    else:
        parts = split(examples[rank() :: world_size()], max_tokens)
    return [model.collate(part, include_prompt) for part in parts]


@torch.no_grad()
def per_token(
    model: Backbone,
    examples: list[Example],
    max_tokens: int,
    compute: Callable[[Batch], list[Tensor]],
    skip: Collection[Example] = (),
) -> Tensor:
    """Run `compute`, which returns K tensors [N], on all examples. Every rank gets all [K, N].

    The examples in `skip` are not run, and their tokens get NaN.
    """
    wanted = [example for example in examples if example not in skip]
    batches = micro_batches(model, wanted, max_tokens)
    # Start every micro-batch before copying any result, so that a GPU never idles.
    results = [torch.stack(compute(batch)) for batch in batches]

    starts = accumulate((example.n_answer_tokens for example in examples), initial=0)
    start_of = dict(zip(examples, starts, strict=False))
    own = []  # where each of this rank's examples starts, and its values
    for batch, result in zip(batches, results, strict=True):
        ends = np.cumsum([example.n_answer_tokens for example in batch.examples], dtype=int)
        pieces = np.split(result.cpu().numpy(), ends, axis=1)
        own += [(start_of[e], piece) for e, piece in zip(batch.examples, pieces, strict=False)]

    shape = len(results[0]), count_answer_tokens(examples)
    whole = torch.full(shape, torch.nan, dtype=results[0].dtype)
    for start, piece in chain.from_iterable(gather(own)):
        whole[:, start : start + piece.shape[1]] = torch.from_numpy(piece)
    return whole


def prepare_for_ddp(model: nn.Module) -> dict[str, Any]:
    """Allocate the model's gradients, and return the keyword arguments for DDP.

    DDP turns existing gradients into its buffers. Otherwise the first update holds two copies.
    """
    if isinstance(model, Backbone):  # a backward pass on an empty batch allocates them
        outputs = tree_leaves(model(model.collate([])))
        used = [x.sum() for x in outputs if isinstance(x, Tensor) and x.requires_grad]
        torch.stack(used).sum().backward()
        model.zero_grad(set_to_none=False)
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {
        "gradient_as_bucket_view": True,
        # A loss may then leave out a head. It also stops DDP from rearranging its buffers after
        # one update, which would make a resumed run round differently.
        "find_unused_parameters": True,
        # Ranks may run different numbers of forward passes, so a forward must not wait for others.
        "forward_sync_buffers" if renamed else "broadcast_buffers": False,  # renamed in torch 2.13
    }
