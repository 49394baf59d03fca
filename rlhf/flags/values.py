"""Check and complete a dataclass of flags, whether a command line or a call has filled it."""

import dataclasses
import inspect
import json
import math
import operator
import os
import re
import typing
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.compat.old_runs import upgrade
from rlhf.flags.base import Flags, function_name
from rlhf.flags.groups import RunFlags
from rlhf.flags.rollouts import RolloutFlags
from rlhf.messages import UserError

PACKAGE = Path(__file__).parent.parent
PATH_NAMES = ("_path", "_file", "_dir", "_folder", "dataset_name")  # how such flags' names end
BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
ALTERNATIVES = {  # a flag that is given leaves no place for these, from a config or a checkpoint
    "num_train_epochs": ["max_steps"],
    "per_device_train_batch_size": ["batch_size"],
    "num_mini_batches": ["mini_batch_size"],
    "train_file": ["dataset_name"],
    "dataset_name": ["train_file"],
}
NEVER_INHERITED = {"output_dir", "resume", "overwrite_output_dir", "preview", "trust_remote_code"}
FROM_PYTHON = "<from Python: "  # how a record names rows or a function, which it cannot hold
# In an output folder: the settings of a run that will replace the result there, until it has saved.
REPLACING = ".replacing"
SCRIPTS_FLAGS = """adap_kl_ctrl alpha awac_scale beta center cliprange cliprange_value cql_scale
    critic_learning_rate critic_name_or_path decode_beta drop_tied_groups dueling entropy_scaling
    freeze_model gamma group_size head_width init_kl_coef kl_horizon kl_target lam margin
    nll_on_prompt nll_weight ppo_epochs reward_baseline reward_column
    reward_input shared_q_head standardize_rewards steps_for_target_q_sync tau teacher_name_or_path
    two_qs vf_coef whiten_advantages""".split()


def declared(cls: type) -> dict[str, tuple[type, dict[str, Any]]]:
    """Each flag's group and rules, from the class that first declared it."""
    found: dict[str, tuple[type, dict[str, Any]]] = {}
    for base in reversed(cls.__mro__):
        for name in inspect.get_annotations(base):
            if name not in ("given", "filled", "_") and dataclasses.is_dataclass(base):
                rules = dict(base.__dataclass_fields__[name].metadata)
                group, inherited = found.get(name, (base, {}))
                found[name] = (group, inherited | rules)
    return found


def is_shared(group: type) -> bool:
    """Whether a class of flags is this package's, and not a script's."""
    return group.__module__.startswith("rlhf.flags.")


def is_public(name: str) -> bool:
    """Whether a flag is one of ours. One that a user adds to a copy might be a password."""
    return name in declared(RolloutFlags) or name in SCRIPTS_FLAGS


def kind_of(hint: Any) -> Any:
    """X, from list[X], X | None or X."""
    return (typing.get_args(hint) or [hint])[0]


def convert(kind: type, rules: dict[str, Any], text: str) -> Any:
    """A flag's value, or a ValueError that says what it takes."""
    if kind is bool:
        if text.lower() not in ("true", "false", "1", "0", "yes", "no"):
            raise ValueError(f"takes true or false, not {text!r}")
        return text.lower() in ("true", "1", "yes")
    try:
        value = kind(text)
    except ValueError:
        expected = "a whole number" if kind is int else "a number"
        raise ValueError(f"takes {expected}, not {text!r}") from None
    if kind is float and not math.isfinite(value):
        raise ValueError(f"must be finite, not {text}")
    if value not in rules.get("choices", [value]):
        raise ValueError(f"takes {', '.join(map(str, rules['choices']))}, not {text!r}")
    for rule, holds in BOUNDS.items():
        if rule in rules and not holds(value, rules[rule]):
            raise ValueError(f"must be {rule.replace('_', ' ')} {rules[rule]}, not {text}")
    return value


def find_path(spec: str) -> str:
    """Expand ~. In an install, paths into recipes/ and examples/ lead to the bundled ones."""
    file = spec.rsplit(":", 1)[0]
    if file.startswith(("recipes/", "examples/")) and not os.path.exists(file):
        for root in (PACKAGE, PACKAGE.parent):  # the second is a checkout's
            if (root / file).is_file():
                return str(root / spec)
    return os.path.expanduser(spec)


def as_typed(name: str, value: Any, hint: Any, rules: dict[str, Any]) -> Any:
    """The value that a command line would give. Rows and functions stay as they are."""
    kind, takes_list = kind_of(hint), typing.get_origin(hint) is list
    if value is None or callable(value) or kind not in (bool, int, float, str):
        return value
    if name.endswith("_file") and isinstance(value, Sized) and not isinstance(value, str):
        return value
    several = isinstance(value, list | tuple) and (takes_list or rules.get("repeatable"))
    items = list(value) if several else [value]
    if rules.get("commas"):
        items = [part.strip() for part in ",".join(map(str, items)).split(",") if part.strip()]
    try:
        items = [x if callable(x) else convert(kind, rules, str(x)) for x in items]
    except ValueError as error:
        raise UserError(f"--{name} {error}.") from None
    if rules.get("path") or rules.get("model") or name.endswith(PATH_NAMES):
        items = [find_path(x) if isinstance(x, str) else x for x in items]
    return items if takes_list or len(items) != 1 else items[0]


def recorded(args: Flags) -> dict[str, Any]:
    """Every flag, as JSON can hold it."""

    def plain(name: str, value: Any) -> Any:
        if callable(value):
            return f"{FROM_PYTHON}{function_name(value)}>"
        if name.endswith("_file") and not isinstance(value, str | None):
            return f"{FROM_PYTHON}rows>"
        return [plain(name, x) for x in value] if isinstance(value, list) else value

    return {name: plain(name, getattr(args, name)) for name in declared(type(args))}


def as_of(record: dict[str, Any], cls: type) -> dict[str, Any]:
    """The value of each of these flags in a recorded run."""
    stored, implied = record["settings"], record["implied"]
    stored = stored | {name: x for name, x in implied.items() if stored.get(name) is None}
    return {name: stored.get(name, default) for name, default in recorded(cls()).items()}


def resumed_record(args: Flags) -> dict[str, Any]:
    """That of the run which these flags resume, or {}. The run reports any damage."""
    if not (isinstance(args, RunFlags) and args.resume and args.output_dir):
        return {}
    folder = Path(args.output_dir)
    with suppress(OSError, ValueError):
        return upgrade(json.loads((folder / REPLACING).read_bytes()))
    checkpoints = [p for p in folder.glob("checkpoint-*") if re.fullmatch(r"\D+\d+", p.name)]
    checkpoints.sort(key=lambda path: int(path.name.rpartition("-")[2]), reverse=True)
    for path in [*(checkpoint / "state.json" for checkpoint in checkpoints), folder / "rlhf.json"]:
        with suppress(OSError, ValueError, TypeError):
            record = dict(json.loads(path.read_bytes()))
            with suppress(OSError, ValueError):  # a later launch may have made the run longer
                record["settings"] = dict(json.loads((folder / "args.json").read_bytes()))
            return upgrade(record)
    return {}


def inherit(args: Flags) -> None:
    """A resumed run takes from its checkpoint every setting that it is not given."""
    record = resumed_record(args)
    stored = record.get("settings")
    if not stored or stored.keys() - declared(type(args)).keys():
        return  # if another script has made it, the run will say so
    displaced = {other for name in args.given for other in ALTERNATIVES.get(name, [])}
    for name, value in as_of(record, type(args)).items():
        if name not in args.given | displaced | NEVER_INHERITED and FROM_PYTHON not in str(value):
            setattr(args, name, value)


def values_of(args: Flags) -> dict[str, Any]:
    return {name: getattr(args, name) for name in declared(type(args))}


def complete(args: Flags) -> None:
    """Check the given flags, and fill in all that follows from them without the model."""
    if values_of(args) == {name: after for name, (_, after) in args.filled.items()}:
        return
    # Some flag has changed since they were last filled in, so work the defaults out again.
    for name, (before, after) in args.filled.items():
        if getattr(args, name) == after:
            setattr(args, name, before)
    hints, defaults = typing.get_type_hints(type(args)), type(args)()
    for name, (_, rules) in declared(type(args)).items():
        if (value := getattr(args, name)) != getattr(defaults, name):
            setattr(args, name, as_typed(name, value, hints[name], rules))
            args.given |= {name}  # it may have been assigned, or set by `dataclasses.replace`
    asked = values_of(args)
    inherit(args)
    args.check()
    args.filled = {name: (x, getattr(args, name)) for name, x in asked.items()}
