"""The command that a stopped run prints, which resumes it."""

import os
import shlex
import sys

from rlhf.ddp import world_size
from rlhf.flags.groups import TrainingFlags
from rlhf.run.saving.record import same, script_of


def program(args: TrainingFlags) -> list[str]:
    """The script, or -m and its name. If Python called `main`, nothing."""
    script = script_of(args)
    if not (script and same(str(script), sys.argv[0])):
        return []
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return [word for word in words if word != "-u"] or [sys.argv[0]]


def resume_command(args: TrainingFlags) -> str:
    if not program(args):
        return f"main(Args(..., output_dir={args.output_dir!r}, resume=True))"
    launcher = ["python"]
    if per_node := os.environ.get("LOCAL_WORLD_SIZE"):
        launcher = ["torchrun", "--nproc_per_node", per_node]
        if (nodes := world_size() // int(per_node)) > 1:
            launcher += ["--nnodes", str(nodes), "--node_rank", "THIS_NODE"]
            for name in ("MASTER_ADDR", "MASTER_PORT"):
                launcher += [f"--{name.lower()}", os.environ[name]]
    flags = sys.argv[1:] or ["--config", "demo"]
    flags += [] if args.output_dir in flags else ["--output_dir", args.output_dir]
    flags += [] if args.resume else ["--resume"]
    return shlex.join([*launcher, *program(args), *flags])
