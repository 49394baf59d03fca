"""The two ways of speaking to the user: a notice, and an error that needs no traceback."""

import os
import sys

from tqdm import tqdm


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


def is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Print once, however many ranks there are, without breaking the progress bar."""
    if is_main_rank():
        tqdm.write(text)
        sys.stdout.flush()


def notice(text: str) -> None:
    if is_main_rank():
        tqdm.write(f"notice: {text}", file=sys.stderr)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
