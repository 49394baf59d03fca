"""Joining and leaving the other ranks, and the failures and signals that must reach them all."""

import gc
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlhf import UserError
from rlhf.ddp import gather, rank, world_size
from rlhf.ddp import micro_batches as micro_batches  # old programs import these three from here
from rlhf.ddp import per_token as per_token
from rlhf.ddp import prepare_for_ddp as prepare_for_ddp

T = TypeVar("T")
TIMEOUT = timedelta(hours=2)  # another machine may still be tokenizing, or rank 0 saving


def join(device: torch.device) -> None:
    if world_size() == 1 or dist.is_initialized():
        return
    store, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
    # torchrun's store outlives a restart, and would hand out the dead workers' addresses.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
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


class Stopped(UserError):
    """A signal, whose number is the argument, has cut a step short."""


class StopRequest:
    """A signal, remembered until the step is over."""

    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self.interrupts = False
        self.previous: dict[Any, Any] = {}

    def listen(self) -> None:
        # A closed terminal's and SLURM's, unless Windows lacks them or nohup has them ignored.
        others = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name)]
        others = [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
        for number in (signal.SIGINT, signal.SIGTERM, *others):
            self.previous[number] = signal.signal(number, self.receive)

    def receive(self, number: int, frame: Any) -> None:
        again = self.received == number == signal.SIGINT  # a second Ctrl-C does not wait
        self.received = number
        if again or self.interrupts:
            raise KeyboardInterrupt  # which a user's `except Exception` lets through

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """A signal that comes before this block or in it ends it at once, with `Stopped`."""
        try:
            self.interrupts = True
            if self.received:
                raise Stopped(self.received)
            yield
        except KeyboardInterrupt:
            if not self.received:
                raise
        finally:
            self.interrupts = False
        if self.received:  # even if the block caught the interrupt, and went on
            raise Stopped(self.received)

    def on_any_rank(self) -> int:
        return max(gather(self.received))

    def stop_listening(self) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)
        self.previous = {}
