"""A script's entry point: parse the flags, call `main`, and end well whatever happens.

Settings that hold for the whole process are made here, and not by the library's other functions.
"""

import errno
import io
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rlhf.ddp import rank
from rlhf.fast.process import tune_process
from rlhf.flags import TrainingFlags
from rlhf.flags.parser import F, parse
from rlhf.messages import UserError, first_line
from rlhf.run.process import active, ranks

BAD_PATH = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
OUT_OF_MEMORY = (
    "out of memory. These help and leave the result as it is: a lower --micro_batch_tokens or "
    "--sampling_batch_size, --gradient_checkpointing, --shard_optimizer. These change it: "
    "--use_peft, --load_in_4bit, a lower --max_length."
)
FULL_DISK = (
    "the disk is full. Make room, then add --resume, which goes on from the last checkpoint if "
    "there is one, and otherwise starts again."
)
NO_COMPILER = "--compile needs a C and C++ compiler, and none works here. Install one, or drop it."


class Unbreakable:
    """A stream whose reader may go. Ctrl-C also kills `tee`, and the run must still save."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def call(self, method: Callable[..., Any], *text: str) -> Any:
        try:
            return method(*text)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # the second is a closed terminal's
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            return method(*text)

    def write(self, text: str) -> int:
        return self.call(self.stream.write, text)

    def flush(self) -> None:
        self.call(self.stream.flush)


def exit_despite_threads(code: int) -> None:
    """Python waits for every thread before it exits, and one of a reward's may hang for ever."""
    exiting = threading.Event()

    def watch() -> None:
        exiting.wait()
        time.sleep(5)
        if any(not t.daemon and t is not threading.main_thread() for t in threading.enumerate()):
            os._exit(code)

    threading.Thread(target=watch, daemon=True).start()
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]  # `atexit` is too late


def fail(message: str) -> NoReturn:
    if rank() != 0:
        # If rank 0 has the same error, torchrun ends this wait, so it is printed only once.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(3)
        message = f"on rank {rank()}: {message}"
    sys.exit(f"error: {message}")


def watch_main(main: Callable[[F], object], args: F) -> None:
    """Call `main`, with the run's guard told of every optimizer's step, and save after an error."""

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if run := active.get():
            run.guard.notice_if_unkept(optimizer)

    try:
        with register_optimizer_step_pre_hook(before_step):
            main(args)
    except (SystemExit, KeyboardInterrupt) as stop:
        code = getattr(stop, "code", 128 + signal.SIGINT)
        if code:
            exit_despite_threads(code if isinstance(code, int) else 1)
        raise
    except Exception:
        exit_despite_threads(1)
        with active.saving_after_errors():
            raise


def launch(main: Callable[[F], object], flags: type[F], demo: str | None = None) -> None:
    """`demo` names the bundled settings that run when there are no arguments."""
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        args = parse(flags, sys.argv[1:], demo)
        if isinstance(args, TrainingFlags):
            sys.stdout, sys.stderr = Unbreakable(sys.stdout), Unbreakable(sys.stderr)
        import transformers  # only now, so that --help need not wait for it

        transformers.logging.set_verbosity_error()  # the loader reports missing weights itself
        transformers.logging.disable_progress_bar()
        watch_main(main, args)
    except UserError as error:
        fail(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (MemoryError, RuntimeError, OSError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate", str(error)):
            fail(f"{OUT_OF_MEMORY} ({first_line(error)[:200]})")
        if re.search(r"No working C\+\+ compiler|Failed to find C compiler", str(error)):
            fail(NO_COMPILER)
        if getattr(error, "errno", None) == errno.ENOSPC:
            fail(FULL_DISK)
        if isinstance(error, OSError) and error.errno in BAD_PATH:
            fail(
                f"cannot use {error.filename}: {error.strerror}. "
                "Give another path (or --cache_dir)."
            )
        raise
    ranks.leave()
