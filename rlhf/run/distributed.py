"""Ranks. Gradients travel through DDP, and everything else through `gather`."""

import gc
import itertools
import os
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from rlhf import versions
from rlhf.batch import MIN_SHARED, Batch, Example, common_prefix
from rlhf.flags.groups import world_size
from rlhf.messages import UserError, first_line, is_main_rank
from rlhf.model import Backbone

T = TypeVar("T")
TIMEOUT = timedelta(hours=2)  # another machine may still be tokenizing, or rank 0 saving


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def join(device: torch.device) -> None:
    if world_size() == 1 or dist.is_initialized():
        return
    store, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
    # torchrun's store outlives a restart, and would hand out the dead workers' addresses.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank(), world_size=world_size(), timeout=TIMEOUT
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


def gather_results(action: Callable[[], T]) -> list[T]:
    """Every rank's result of `action`. If it fails on one rank, it raises on all of them."""
    try:
        result = action()
    except Exception as error:
        report = f"on rank {rank()}:\n{traceback.format_exc()}"
        gather(error if isinstance(error, UserError) else UserError(report))
        raise
    results = gather(result)
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results


def on_main_rank(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 while the others wait. All get its result, or its error."""
    result: Any = gather_results(lambda: action() if is_main_rank() else None)[0]
    return result


def all_ranks_reach(name: str, seconds: float = 10) -> bool:
    """A barrier that gives up. It is no collective, so other ranks may be waiting in one."""
    if world_size() == 1:
        return True
    store, deadline = dist.distributed_c10d._get_default_store(), time.monotonic() + seconds
    store.set(f"{name}/{rank()}", "here")
    while not store.check([f"{name}/{other}" for other in range(world_size())]):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def spread(work: Callable[[range], list[T]], count: int) -> list[T]:
    """Give each rank a stretch of `count` jobs. Every rank gets all the results, in order."""
    own = range(count * rank() // world_size(), count * (rank() + 1) // world_size())
    return [
        result for share in gather_results(lambda: work(own) if own else []) for result in share
    ]


def shared_prompt(example: Example) -> tuple[int, ...]:
    """The prompt, if a packed batch computes it once for neighbouring examples that have it."""
    first, *others = example.sequences
    length = [*first.is_answer, True].index(True)
    return tuple(first.ids[:length]) if length >= MIN_SHARED and not others else ()


def split(examples: list[Example], max_tokens: int, packed: bool) -> list[list[Example]]:
    """This rank's examples, in at least one part. Ranks get similar numbers of tokens."""
    prompts = {example: shared_prompt(example) if packed else () for example in examples}
    sizes = {}  # without a shared prompt
    for example in examples:
        first, *others = (sequence.ids for sequence in example.sequences)
        rest = sum(len(ids) - packed * common_prefix(ids, first) for ids in others)
        sizes[example] = len(first) - len(prompts[example]) + rest

    def cost(part: list[Example]) -> int:
        if packed:
            return sum(sizes[e] for e in part) + sum(map(len, {prompts[e] for e in part}))
        lengths = [len(sequence.ids) for example in part for sequence in example.sequences]
        return len(lengths) * max(lengths)

    def by_prompt(part: list[Example]) -> list[list[Example]]:
        groups: dict[Any, list[Example]] = {}
        for example in part:
            groups.setdefault(prompts[example] or example, []).append(example)
        return list(groups.values())

    # A prompt's answers go to one rank, unless they are so many that the loads would be uneven.
    most = len(examples) / (2 * world_size())
    groups = []
    for group in by_prompt(examples):
        groups += [group] if len(group) <= most else [[example] for example in group]
    loads = [0] * world_size()
    own: list[Example] = []
    for group in sorted(groups, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(group)
        own += group if lightest == rank() else []

    parts: list[list[Example]] = [[]]
    for example in itertools.chain(*by_prompt(own)):
        if parts[-1] and cost([*parts[-1], example]) > max_tokens:
            parts.append([])
        parts[-1].append(example)
    return parts


def micro_batches(
    model: Backbone, examples: list[Example], max_tokens: int, include_prompt: bool = False
) -> list[Any]:
    """This rank's share of the examples, as batches of at most `max_tokens` each.

    A rank with no share gets one empty batch, so that it takes part in the backward pass.
    """
    parts = split(examples, max_tokens, model.can_pack(examples))
    return [model.collate(part, include_prompt) for part in parts]


@torch.no_grad()
def per_token(
    model: Backbone,
    examples: list[Example],
    max_tokens: int,
    compute: Callable[[Batch], list[Tensor]],
) -> Tensor:
    """From K tensors [N] for each micro-batch to [K, N] for all the examples, on every rank."""
    index = {example: i for i, example in enumerate(examples)}
    own: dict[int, np.ndarray] = {}
    for batch in micro_batches(model, examples, max_tokens):
        if batch.examples:
            lengths = [example.n_answer_tokens for example in batch.examples]
            pieces = torch.stack(compute(batch)).cpu().split(lengths, dim=1)
            own |= {index[e]: x.numpy() for e, x in zip(batch.examples, pieces, strict=True)}
    merged = {i: piece for share in gather(own) for i, piece in share.items()}
    return torch.from_numpy(np.concatenate([merged[index[e]] for e in examples], axis=1))


def prepare_for_ddp(model: nn.Module) -> dict[str, Any]:
    """Allocate the model's gradients, and return the options to wrap it with.

    DDP adopts gradients that exist as its own buffers. Otherwise the first update holds two sets.
    """
    if isinstance(model, Backbone):  # a warm-up backward, on an empty batch
        outputs = tree_leaves(model(model.collate([])))
        used = [x.sum() for x in outputs if isinstance(x, Tensor) and x.requires_grad]
        torch.stack(used).sum().backward()
        model.zero_grad(set_to_none=False)
    hide_unused_parameters_warning(next(model.parameters()).device)
    return {
        "gradient_as_bucket_view": True,
        # A loss may then leave out a head. It also stops DDP from rearranging its buffers after
        # one update, which would make a resumed run round differently.
        "find_unused_parameters": True,
        "init_sync": not isinstance(model, Backbone),  # every rank has loaded the same weights
        **versions.no_buffer_sync(),  # ranks may run different numbers of forward passes
    }


def hide_unused_parameters_warning(device: torch.device) -> None:
    """DDP warns about `find_unused_parameters` once, from C++, where Python cannot filter it.

    So a dummy model triggers the warning first, while stderr is redirected.
    """
    with torch.device("meta"):  # which draws no random numbers
        layer = nn.Linear(1, 1)
    dummy = DistributedDataParallel(
        layer.to_empty(device=device), init_sync=False, find_unused_parameters=True
    )
    stderr = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            dummy(torch.zeros(1, device=device))
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
