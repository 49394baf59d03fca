"""Ending early without losing work: on SIGTERM or Ctrl-C, and on an error."""

import signal
import weakref
from typing import Any

from rlhf.run.distributed import gather

active_runs: weakref.WeakSet[Any] = weakref.WeakSet()  # the run that is training, if any


def save_finished_steps() -> None:
    for run in list(active_runs):
        run.save_after_error()


class StopRequest:
    """A signal, remembered until the step is over."""

    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self.previous: dict[Any, Any] = {}

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            self.previous[number] = signal.signal(number, self.receive)

    def receive(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received = number

    def on_any_rank(self) -> int:
        return max(gather(self.received))

    def stop_listening(self) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)
