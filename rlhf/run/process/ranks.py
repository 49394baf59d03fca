"""Joining and leaving the other ranks, and the failures that must reach them all."""

import gc
import time
import traceback
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlhf import UserError
from rlhf.ddp import gather, rank, world_size

T = TypeVar("T")
TIMEOUT = timedelta(hours=2)  # another machine may still be tokenizing, or rank 0 saving


def name_of_attempt(store: dist.Store) -> str:
    """A new name, the same on all ranks.

    torchrun's store outlives a restart, and would hand out the dead workers' addresses. Each
    machine counts its restarts alone, so every rank asks rank 0, under a key that is its own.
    """
    name = uuid.uuid4().hex
    if rank() != 0:
        store.set(f"asks/{rank()}", name)
        name = store.get(f"answers/{name}").decode()
        store.add(f"heard/{name}", 1)
        return name
    while store.add(f"heard/{name}", 0) < world_size() - 1:
        for other in range(1, world_size()):
            store.set(f"answers/{store.get(f'asks/{other}').decode()}", name)
        time.sleep(0.05)
    return name


def join(device: torch.device) -> None:
    if world_size() == 1 or dist.is_initialized():
        return
    store, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store = dist.PrefixStore(name_of_attempt(store), store)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank(), world_size=world_size(), timeout=TIMEOUT
    )


def leave() -> None:
    if dist.is_initialized():
        # While DDP lives, so do the group's threads, and one that outlasts Python aborts the exit.
        gc.collect()
        dist.destroy_process_group()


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
    result: Any = gather_results(lambda: action() if rank() == 0 else None)[0]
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
