"""A script's entry point: parse the flags, call `main`, and end well whatever happens."""

import errno
import io
import re
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

import torch

from rlhf.flags.groups import world_size
from rlhf.flags.parser import F, parse
from rlhf.memory import keep_freed_memory
from rlhf.messages import UserError, first_line, is_main_rank
from rlhf.run import distributed
from rlhf.run.stopping import save_finished_steps

BAD_PATH = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
OUT_OF_MEMORY = (
    "out of memory. These help and leave the result as it is: a lower --micro_batch_tokens or "
    "--sampling_batch_size, --gradient_checkpointing, --shard_optimizer. These change it: "
    "--use_peft, --load_in_4bit, a lower --max_length."
)


def fail(message: str) -> NoReturn:
    if not is_main_rank():
        # If rank 0 has the same error, torchrun ends this wait, so it is printed only once.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(3)
        message = f"on rank {distributed.rank()}: {message}"
    sys.exit(f"error: {message}")


def launch(main: Callable[[F], None], flags: type[F], demo: str | None = None) -> None:
    """`demo` names the bundled settings that run when there are no arguments."""
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        try:
            main(parse(flags, sys.argv[1:], demo))
        except Exception as error:
            # Memory can run out within a backward, which leaves the ranks' collectives unmatched.
            if world_size() == 1 or not isinstance(error, torch.OutOfMemoryError):
                save_finished_steps()
            raise
    except UserError as error:
        fail(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (MemoryError, RuntimeError, OSError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate", str(error)):
            fail(f"{OUT_OF_MEMORY} ({first_line(error)[:200]})")
        if getattr(error, "errno", None) == errno.ENOSPC:
            fail(
                "the disk is full. Saved checkpoints are still good: make room, then add --resume."
            )
        if isinstance(error, OSError) and error.errno in BAD_PATH:
            fail(
                f"cannot use {error.filename}: {error.strerror}. "
                "Give another path (or --cache_dir)."
            )
        raise
    distributed.leave()
