"""The record of a run's settings, and of whether and where an earlier run continues."""

import importlib.metadata
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from rlhf.compat.old_runs import upgrade
from rlhf.data import Data
from rlhf.ddp import world_size
from rlhf.flags.groups import TrainingFlags
from rlhf.flags.rewards import ScoringFlags
from rlhf.flags.values import REPLACING, as_of, declared, is_shared, recorded
from rlhf.messages import UserError, notice
from rlhf.pretrained.files import USAGE, read_json, write_json
from rlhf.pretrained.fingerprints import checksum, config_fingerprint, fingerprint
from rlhf.pretrained.source import Source
from rlhf.pretrained.written import is_run_output
from rlhf.run.progress import Progress
from rlhf.run.saving.folder import STATE, Folder

# These shape only the evaluation's samples, unless the script trains on samples.
SAMPLING_GROUPS = ("SamplingFlags", "ScoringFlags")


def script_of(args: TrainingFlags) -> Path | None:
    """The file that declares the flags. A notebook has none."""
    module = type(args).__module__
    module = "__main__" if is_shared(type(args)) else module
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


def identity(args: TrainingFlags, data: Data) -> dict[str, Any]:
    """What a resumed run is compared by, apart from its models: script, data and flags."""
    script = script_of(args)
    code = {"the script": script}
    functions = args.reward_functions() if isinstance(args, ScoringFlags) else {}
    for name, spec in functions.items():
        which = f" {name}" if len(functions) > 1 else ""
        if isinstance(spec, str):
            code[f"the file of --reward_fn{which}"] = Path(spec.rpartition(":")[0])
    if isinstance(args.reply_fn, str):
        code["the file of --reply_fn"] = Path(args.reply_fn.rpartition(":")[0])
    return {
        "kind": data.kind,
        "data": data.fingerprint,
        "data_version": data.version,
        "total_steps": data.total_steps,
        "script": script.name if script else None,
        "code": {what: checksum(path) for what, path in code.items() if path},
        "settings": recorded(args),
    }


def installed_versions() -> dict[str, str | None]:
    """`datasets` is needed only for the hub's data sets, so it may be None."""
    found: dict[str, str | None] = {"torch": str(torch.__version__)}  # with its build, as +cu130
    for name in ("transformers", "datasets", "numpy"):
        found[name] = next((d.version for d in importlib.metadata.distributions(name=name)), None)
    return found | {"python": platform.python_version()}


def record(identity: dict[str, Any]) -> dict[str, Any]:
    """What goes in args.json."""
    run = {name: x for name, x in identity.items() if name != "settings"} | {"ranks": world_size()}
    about = {"run": run, "versions": installed_versions()}
    return {"script": identity["script"]} | identity["settings"] | about


def deciding_flags(args: TrainingFlags, data: Data) -> dict[str, dict[str, Any]]:
    """The flags that decide the result, each with its rules."""
    return {
        name: rules
        for name, (group, rules) in declared(type(args)).items()
        if not rules.get("may_change")
        and (group.__name__ not in SAMPLING_GROUPS or data.kind == "prompts")
    }


def check_no_input_is_replaced(args: TrainingFlags, data: Data) -> None:
    output = Path(args.output_dir).resolve()
    for path in map(Path.resolve, data.files):
        if output in (path.parent, path.parent.parent) and is_run_output(path):
            raise UserError(
                f"the run would replace {path}, which it reads. Give another --output_dir."
            )
    source, flags = Source.of(args), declared(type(args)).items()
    others = [getattr(args, name) for name, (_, rules) in flags if rules.get("model")]
    for model in filter(None, (source.base, source.adapter, *others)):
        path = Path(model).resolve()
        folder = path.parent if path.name.startswith("checkpoint-") else path
        if folder in (output, *(x.path for x in Folder(output).earlier_results())):
            raise UserError(
                f"saving would replace the model in {model}. Give another --output_dir."
            )


def check_models(earlier: dict[str, Any], args: TrainingFlags, data: Data) -> dict[str, Any]:
    """Returns the fingerprints of each model that decides the result, by its flag."""
    sources = {"model_name_or_path": Source.of(args)}
    for name, rules in deciding_flags(args, data).items():
        if rules.get("model") and getattr(args, name):
            sources[name] = Source.find(args, getattr(args, name))
    marks: dict[str, dict[str, int | None]] = {
        "models": {name: fingerprint(source) for name, source in sources.items()},
        "configs": {name: config_fingerprint(source) for name, source in sources.items()},
    }
    for part, change in (("models", "other weights"), ("configs", "another config")):
        for name, old in earlier.get(part, {}).items():  # older runs recorded fewer
            if old is not None and marks[part].get(name) not in (old, None):
                raise UserError(
                    f"cannot resume: the model that --{name} names has {change} than when the "
                    "run began. Put the old files back, or start afresh in another --output_dir."
                )
    return marks


def find_start(folder: Folder, args: TrainingFlags, data: Data) -> Progress:
    """Claim the folder, and find out what it holds."""
    check_no_input_is_replaced(args, data)
    found_result = folder.claim(may_hold_result=args.resume or args.overwrite_output_dir)
    has_weights = folder.has_model() or bool(folder.checkpoints())
    # If the last run here stopped before it replaced the result, that is the run to start again.
    if not args.resume or (folder.path / REPLACING).exists():
        if has_weights:
            mark_as_replacing(folder, args, data)
        return Progress("fresh", found_result)
    checkpoint, total = folder.newest_whole_checkpoint(), data.total_steps
    if is_finished(folder, checkpoint, total):
        earlier = earlier_run(folder, None, args, data)
        return Progress("finished", True, earlier, step=total, finished=total, saved=total)
    earlier = earlier_run(folder, checkpoint, args, data)
    if checkpoint:
        return Progress.resumed(checkpoint, earlier)
    return Progress("fresh", found_result, earlier)


def mark_as_replacing(folder: Folder, args: TrainingFlags, data: Data) -> None:
    marker = folder.path / REPLACING
    if args.max_steps == 0:
        raise UserError(
            f"--max_steps 0 would replace the model in {folder.path} with an untrained run. To "
            "evaluate it, give it as --model_name_or_path, with another --output_dir."
        )
    if not (args.overwrite_output_dir or folder.has_model()):
        raise UserError(
            f"{folder.path} holds an unfinished run, and a later one stopped before it "
            "could replace that. To go on with the later run, add --overwrite_output_dir; with "
            f"the earlier one, delete {marker}."
        )
    with folder.writing() as temporary:
        record = {"settings": recorded(args), "data_version": data.version}
        write_json(temporary / REPLACING, record)
        (temporary / REPLACING).replace(marker)
    folder.clear_temporary()


def is_finished(folder: Folder, checkpoint: Path | None, total_steps: int) -> bool:
    """Whether the folder's model is the end of a run of this length, evaluation included."""
    if not folder.has_model():
        return False
    usage, state = folder.read(USAGE), read_json(checkpoint / STATE) if checkpoint else {}
    planned = folder.read("args.json").get("run", {}).get("total_steps")  # format 1 has only this
    steps = usage.get("steps", planned)
    awaits_evaluation = state.get("step") == steps != state.get("evaluated_step", steps)
    # Without a checkpoint of the last step, going on would mean training it all again.
    can_go_on = state.get("step") == steps and not usage.get("complete", not awaits_evaluation)
    return usage.get("planned_steps", steps) == total_steps and not can_go_on


def earlier_run(
    folder: Folder, checkpoint: Path | None, args: TrainingFlags, data: Data
) -> dict[str, Any]:
    """The record of the run that `--resume` continues, if any. It must be this same run."""
    earlier = {}
    if checkpoint:
        earlier = upgrade(read_json(checkpoint / STATE))
    elif folder.has_model():
        earlier = upgrade(folder.read(USAGE) | {"settings": folder.read("args.json")})
    if earlier:
        check_unchanged(earlier, args, data, checkpoint or folder.path)
    if (steps := folder.read(USAGE).get("steps", 0)) > data.total_steps:
        raise UserError(  # the final model can be newer than every checkpoint
            f"resuming would replace the model of {steps} steps in {folder.path} with "
            f"one of {data.total_steps}. Raise --max_steps, or give another --output_dir."
        )
    return earlier


def same(old: Any, new: Any, are_paths: bool = False) -> bool:
    """Equal, or two ways of writing one path."""
    if are_paths and isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(same, old, new))
    both_text = isinstance(old, str) and isinstance(new, str) and old and new
    return old == new or bool(both_text and Path(old).resolve() == Path(new).resolve())


def check_unchanged(stored: dict[str, Any], args: TrainingFlags, data: Data, where: Path) -> None:
    now = identity(args, data)
    edited = [what for what, crc in stored.get("code", {}).items() if now["code"].get(what) != crc]
    if "script" in stored:  # a script may be renamed or edited, but with both it is another
        other_script = stored["script"] != now["script"] and "the script" in edited
    else:  # format 1 did not record it, but another script has other flags
        other_script = bool(stored["settings"].keys() - now["settings"].keys())
    if stored.get("kind") != data.kind or other_script:
        raise UserError(f"{where} was not made by this script. Give another --output_dir.")
    changes, then = [], as_of(stored, type(args))
    for name, rules in deciding_flags(args, data).items():
        old, new = then[name], now["settings"][name]
        if not same(old, new, rules.get("path", False)):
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
            "Give only --output_dir and --resume to keep the old settings, or start afresh in "
            "another --output_dir."
        )
    for what in edited:  # only reported, as the edit may fix what stopped the run
        notice(f"{what} has changed since {where} was saved")
    if total != old_total and "step" not in stored:
        if not args.overwrite_output_dir:
            raise UserError(
                f"{where} holds a finished run of {old_total} steps, but no checkpoint. "
                "Give it as --model_name_or_path, with another --output_dir; or, to train again "
                "from step 0, add --overwrite_output_dir."
            )
    elif total != old_total:
        notice(f"the run had {old_total} steps and now has {total}, as has its schedule")
