"""Speaking to the user: once, however many ranks there are, and around the progress bar."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from rlhf import UserError as UserError
from rlhf.ddp import rank

BAR_DELAY = 2  # seconds


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)
        sys.stdout.flush()


def notice(text: str) -> None:
    if rank() == 0:
        tqdm.write(f"notice: {text}", file=sys.stderr)


def progress(items: Iterable[Any] | None, label: str = "evaluating", **options: Any) -> tqdm:
    """A bar for work that may be long. It appears after two seconds, and goes at the end."""
    options |= {"disable": True} if rank() != 0 else {}
    return tqdm(items, label, leave=False, delay=BAR_DELAY, **options)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
