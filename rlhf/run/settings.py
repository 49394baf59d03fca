"""The record of a run's settings, and the check that a resumed run is still the same run."""

import os
import sys
from pathlib import Path
from typing import Any

from rlhf import versions
from rlhf.data import Data
from rlhf.flags.groups import TrainingFlags, world_size
from rlhf.flags.parser import declared
from rlhf.messages import UserError, notice

# These shape only the evaluation's samples, unless the script trains on samples.
SAMPLING_GROUPS = ("SamplingFlags", "RewardFlags")


def identity(args: TrainingFlags, data: Data) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in declared(type(args))}
    return {
        "kind": data.kind,
        "data": data.fingerprint,
        "total_steps": data.total_steps,
        "settings": values,
    }


def record(args: TrainingFlags, data: Data) -> dict[str, Any]:
    """What goes in args.json."""
    run = identity(args, data)
    about = {"run": run | {"ranks": world_size()}, "versions": versions.installed()}
    return about["run"].pop("settings") | about


def same(old: Any, new: Any) -> bool:
    """Equal, or two ways of writing one path."""
    both_text = isinstance(old, str) and isinstance(new, str) and old and new
    return old == new or bool(both_text and Path(old).resolve() == Path(new).resolve())


def check_unchanged(stored: dict[str, Any], args: TrainingFlags, data: Data, where: Path) -> None:
    if stored.get("kind") != data.kind:
        raise UserError(f"{where} was not made by this script. Give another --output_dir.")
    changes = []
    for name, (group, rules) in declared(type(args)).items():
        new = getattr(args, name)
        old = stored["settings"].get(name, new)  # a flag from a later release cannot have changed
        for_evaluation = group.__name__ in SAMPLING_GROUPS and data.kind != "prompts"
        if not (same(old, new) or rules.get("harmless") or for_evaluation):
            changes.append(f"--{name} was {old} and is now {new}")
    if stored["data"] != data.fingerprint:
        changes.append("the training data, its tokenizer or its template has changed")
    old_total, total = stored["total_steps"], data.total_steps
    shorter = total < old_total and (
        args.lr_scheduler_type != "constant" or total < stored.get("step", old_total)
    )
    if shorter:
        changes.append(f"the run had {old_total} steps and now has {total} (--max_steps)")
    if changes:
        raise UserError(
            f"cannot resume {where}: {'; '.join(changes)}. "
            "Restore the old settings, or start afresh in another --output_dir."
        )
    if total != old_total:
        notice(
            f"the run had {old_total} steps and now has {total}; the schedule follows the new "
            "length"
        )


def resume_command(args: TrainingFlags) -> list[str]:
    program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]  # the script, or -m NAME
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
    return [*launcher, *(word for word in program if word != "-u"), *flags]
