"""Ranks. Gradients travel through DDP, and everything else through `gather`."""

import gc
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from rlhf import versions
from rlhf.batch import Example, common_prefix
from rlhf.flags.groups import world_size
from rlhf.messages import UserError, first_line, is_main_rank
from rlhf.model import Trunk

T = TypeVar("T")
PATIENCE = timedelta(hours=2)  # another machine may still be tokenizing, or rank 0 saving


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def join(device: torch.device) -> None:
    if world_size() == 1 or dist.is_initialized():
        return
    store, _, _ = next(dist.rendezvous("env://", timeout=PATIENCE))
    # torchrun's store outlives a restart, and would hand out the dead workers' addresses.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank(), world_size=world_size(), timeout=PATIENCE
    )


def leave() -> None:
    if dist.is_initialized():
        # While DDP lives, so do the group's threads, and one that outlasts Python aborts the exit.
        gc.collect()
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    try:
        dist.all_gather_object(values, value)
    except RuntimeError as error:
        raise UserError(
            f"another rank has stopped: see its message. ({first_line(error)})"
        ) from None
    return values


def together(action: Callable[[], T], main_only: bool = False) -> T:
    """Run `action` and wait for all. Returns rank 0's result, or raises any rank's UserError."""
    result: Any = None
    try:
        if is_main_rank() or not main_only:
            result = action()
    except UserError as error:
        result = error
    results = gather(result)
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results[0]


def spread(work: Callable[[list[int]], list[T]], count: int) -> list[T]:
    """Divide `count` jobs over the ranks. Every rank gets all the results, in order."""
    own = list(range(rank(), count, world_size()))
    shares = gather(work(own) if own else [])
    return [shares[i % world_size()][i // world_size()] for i in range(count)]


def split(examples: list[Example], max_tokens: int, packed: bool) -> list[list[Example]]:
    """This rank's micro-batches. Ranks get similar numbers of tokens, and at least one batch."""

    def tokens(example: Example) -> int:
        first, *others = (sequence.ids for sequence in example.sequences)
        return len(first) + sum(len(ids) - packed * common_prefix(ids, first) for ids in others)

    def cost(batch: list[Example]) -> int:
        lengths = [len(sequence.ids) for example in batch for sequence in example.sequences]
        return sum(sizes[example] for example in batch) if packed else len(lengths) * max(lengths)

    sizes = {example: tokens(example) for example in examples}
    loads = [0] * world_size()
    batches: list[list[Example]] = [[]]
    for example in sorted(examples, key=sizes.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += sizes[example]
        if lightest == rank():
            if batches[-1] and cost([*batches[-1], example]) > max_tokens:
                batches.append([])
            batches[-1].append(example)
    return batches


def wrap(model: Trunk) -> nn.Module:
    """DDP that sums gradients: each loss has already divided by the count of all ranks."""
    if world_size() == 1:
        return model

    def rehearse(module: nn.Module) -> None:
        outputs = tree_leaves(module(model.collate([])))
        sums = [x.sum() for x in outputs if x is not None and x.requires_grad]
        torch.stack(sums).sum().backward()

    def add(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    rehearse(model)
    unused = any(p.requires_grad and p.grad is None for p in model.parameters())
    model.zero_grad()
    # Every rank loaded the same weights, so there is nothing to send at the start.
    ddp = DistributedDataParallel(
        model,
        init_sync=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=unused,
        **versions.no_buffer_sync(),
    )
    ddp.register_comm_hook(None, add)
    # DDP rearranges its buckets after one backward, which changes the order of sums. With that
    # behind it, a resumed run rounds exactly as an unbroken one.
    rehearse(ddp)
    return ddp
