"""Dividing a batch over ranks, and a rank's share into micro-batches. torchrun starts the ranks.

Every rank knows all of a step's examples, and works out its own share. Gradients then travel
between the ranks through DDP, and everything else through `gather`.
"""

import functools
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
from rlhf.batch import Batch, Example, count_answer_tokens, spans_of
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
    """Adds up the shares that micro-batches and ranks have in an update's means."""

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


def split(
    examples: list[Example], max_tokens: int, packed: bool, share: bool = True
) -> list[list[Example]]:
    """This rank's examples, in at least one part. Ranks get similar numbers of tokens."""
    share = share and packed

    @functools.cache
    def added(before: Example | None, example: Example) -> int:
        """The tokens that it adds to a packed row, with each sequence's last."""
        return sum(own + 1 for _, own in spans_of(example, before if share else None))

    def cost(part: list[Example]) -> int:
        """The tokens of a forward pass over these examples, padding included."""
        if packed:
            return sum(map(added, [None, *part], part))
        lengths = [len(sequence.ids) for example in part for sequence in example.sequences]
        return len(lengths) * max(lengths)

    # A prompt's answers go to one rank, unless they are so many that the loads would be uneven.
    by_prompt: dict[Any, list[Example]] = {}
    for example in examples:
        first = example.sequences[0]
        prompt = tuple(first.ids[: first.prompt_length])
        by_prompt.setdefault(prompt if share else example, []).append(example)
    most = len(examples) / (2 * world_size())
    groups = []
    for group in by_prompt.values():
        groups += [group] if len(group) <= most else [[example] for example in group]
    # Largest first, each group goes to the rank that has the least so far.
    loads = [0] * world_size()
    own: list[Example] = []
    for group in sorted(groups, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(group)
        own += group if lightest == rank() else []
    if share:  # in this order, neighbours have the most in common
        own.sort(key=lambda example: example.sequences[0].ids)

    def fill(enough: float) -> list[list[Example]]:
        """A part is full once it has `enough` tokens, or the next example would not fit."""
        parts: list[list[Example]] = [[]]
        for example in own:
            last = parts[-1]
            if last and (cost(last) >= enough or cost([*last, example]) > max_tokens):
                parts.append([])
            parts[-1].append(example)
        return parts

    # A small last part would leave a GPU idle, so even the parts out, unless that adds one.
    fewest = fill(max_tokens)
    even = fill(sum(map(cost, fewest)) / len(fewest)) if len(fewest) > 1 else fewest
    return even if len(even) <= len(fewest) else fewest


def micro_batches(
    model: Backbone, examples: list[Example], max_tokens: int, include_prompt: bool = False
) -> list[Any]:
    """This rank's share of the examples, as batches of at most `max_tokens` each.

    A longer example is a batch of its own. A rank with no share gets one empty batch, so that it
    takes part in the backward pass.
    """
    parts = split(examples, max_tokens, model.can_pack(examples), model.can_share)
    return [model.collate(part, include_prompt) for part in parts]


@torch.no_grad()
def per_token(
    model: Backbone,
    examples: list[Example],
    max_tokens: int,
    compute: Callable[[Batch], list[Tensor]],
    skip: Collection[Example] = (),
) -> Tensor:
    """From K tensors [N] for each micro-batch to [K, N] for all the examples, on every rank.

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
    """Allocate the model's gradients, and return the options to wrap it with.

    DDP adopts gradients that exist as its own buffers. Otherwise the first update holds two sets.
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
