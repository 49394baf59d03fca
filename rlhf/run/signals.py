"""Ctrl-C, SIGTERM and their kin, which a run answers by saving before it exits."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlhf.ddp import gather
from rlhf.messages import UserError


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
        self.previous, self.received = {}, 0
