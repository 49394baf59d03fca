"""The run that this process is training. An error or a signal, wherever it comes, must reach it."""

import weakref
from typing import Any

runs: weakref.WeakSet[Any] = weakref.WeakSet()  # so that a notebook's failed run can be freed


def set(run: Any) -> None:
    runs.clear()
    runs.update([run] if run else [])


def get() -> Any:
    return next(iter(runs), None)
