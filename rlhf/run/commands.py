"""The commands that a stopped run prints: to go on, and to evaluate what it saved."""

import os
import shlex
import sys
from pathlib import Path

from rlhf.ddp import world_size
from rlhf.flags.groups import OptimizerFlags, RolloutFlags, RunFlags, TrainingFlags, TuningFlags
from rlhf.flags.values import FROM_PYTHON, declared, recorded
from rlhf.run.settings import same, script_of

FOR_TRAINING = (OptimizerFlags, RolloutFlags, RunFlags, TuningFlags)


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
    flags += [] if "output_dir" in args.given else ["--output_dir", args.output_dir]
    flags += [] if args.resume else ["--resume"]
    return shlex.join([*launcher, *program(args), *flags])


def evaluation_commands(args: TrainingFlags, checkpoint: Path) -> str:
    """A run of no steps on the same held-out rows and, if there is a reward, the comparison."""
    output = f"{checkpoint.parent}-at-{checkpoint.name.rpartition('-')[2]}"
    lines = [f"main(Args(..., model_name_or_path={str(checkpoint)!r}, max_steps=0))"]
    if program(args):
        values, defaults = recorded(args), recorded(type(args)())
        values |= {"model_name_or_path": str(checkpoint), "peft_path": None, "revision": None}
        words = ["python", *program(args), "--max_steps", "0", "--output_dir", output]
        for name, (group, _) in declared(type(args)).items():
            value = values[name]
            is_set = value not in (None, defaults[name]) and FROM_PYTHON not in str(value)
            if is_set and group not in FOR_TRAINING:
                words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
        lines = [shlex.join(words)]
        if getattr(args, "has_reward", False):
            files = [str(Path(folder, "samples.jsonl")) for folder in (args.output_dir, output)]
            lines.append(shlex.join(["python", "-m", "rlhf.compare", *files]))
    return "\n".join(lines)
