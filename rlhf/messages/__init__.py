"""Speaking to the user: once, however many ranks there are, and around the progress bar."""

import sys

from tqdm import tqdm

from rlhf import UserError as UserError
from rlhf.ddp import rank


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)
        sys.stdout.flush()


def notice(text: str) -> None:
    if rank() == 0:
        tqdm.write(f"notice: {text}", file=sys.stderr)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
