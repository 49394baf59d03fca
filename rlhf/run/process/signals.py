"""Ctrl-C, SIGTERM and their kin, which a run answers by saving before it exits."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlhf.ddp import gather
from rlhf.messages import UserError

REPEAT = 0.5  # seconds between the interrupts of a block that will not end
listening: set["StopRequest"] = set()


def restore_handlers() -> None:
    """In a forked child. A pool's `terminate` must kill its workers, and ours would not let it."""
    for request in list(listening):
        request.stop_listening()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=restore_handlers)


class Stopped(UserError):
    """A signal, whose number is the argument, has cut a step short."""


class StopRequest:
    """A signal, remembered until the step is over."""

    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self.interrupts = False
        self.previous: dict[Any, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Python gives signals only to the main thread, which is then the caller's
        # A closed terminal's and SLURM's, unless Windows lacks them or nohup has them ignored.
        others = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name)]
        others = [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
        listening.add(self)
        for number in (signal.SIGINT, signal.SIGTERM, *others):
            self.previous[number] = signal.signal(number, self.receive)

    def receive(self, number: int, frame: Any) -> None:
        again = self.received == number == signal.SIGINT  # a second Ctrl-C does not wait
        self.received = self.received or number
        if again or self.interrupts:
            raise KeyboardInterrupt  # which a user's `except Exception` lets through

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """A signal that comes before this block or in it ends it at once, with `Stopped`."""
        done, is_early = threading.Event(), not self.previous  # as in the first evaluation
        if is_early:
            self.listen()
        repeater = threading.Thread(target=self.repeat, args=[done], daemon=True)
        try:
            repeater.start()
            self.interrupts = True
            if self.received:
                raise Stopped(self.received)
            yield
        except KeyboardInterrupt:
            if not self.received:
                raise
        finally:
            self.interrupts = False
            done.set()
            repeater.join()
            received = self.received
            if is_early:
                self.stop_listening()
        if received:  # even if the block caught the interrupt, and went on
            raise Stopped(received)

    def repeat(self, done: threading.Event) -> None:
        """Interrupt again and again: on its way out, a block may wait for a thread that hangs."""
        while not done.wait(REPEAT):
            if self.received and hasattr(signal, "pthread_kill"):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def on_any_rank(self) -> int:
        return max(gather(self.received))

    def stop_listening(self) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)
        self.previous, self.received = {}, 0
        listening.discard(self)
