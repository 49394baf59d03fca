"""The run that this process is training. An error or a signal, wherever it comes, must reach it."""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

runs: weakref.WeakSet[Any] = weakref.WeakSet()  # so that a notebook's failed run can be freed


def set(run: Any) -> None:
    runs.clear()
    runs.update([run] if run else [])


def get() -> Any:
    return next(iter(runs), None)


def interruptible() -> AbstractContextManager[None]:
    """For calls of a user's function, which may hang: a signal ends the block at once."""
    return run.stop_request.interrupting() if (run := get()) else nullcontext()


def saving_after_errors() -> AbstractContextManager[None]:
    return run.saving_after_errors() if (run := get()) else nullcontext()
