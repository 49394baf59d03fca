"""Fill a dataclass of flags from its defaults, then a TOML file, then the command line."""

import argparse
import dataclasses
import difflib
import functools
import inspect
import math
import operator
import os
import sys
import tomllib
import typing
from glob import glob
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from rlhf.flags.groups import Flags
from rlhf.messages import UserError, notice

F = TypeVar("F", bound=Flags)

DEMOS = Path(__file__).parent.parent / "demo"
RETIRED = ["model_type", "device_map", "use_fast_tokenizer", "do_train", "do_eval"]
RETIRED += ["overwrite_cache", "min_target_length", "optim"]
PATH_NAMES = ("_path", "_file", "_dir", "_folder", "dataset_name")  # how such flags' names end
# TRL's flags that have other names here. docs/migrating.md lists them too.
TRL_FLAGS = {
    "num_generations": "--group_size",
    "num_iterations": "--ppo_epochs",
    "num_ppo_epochs": "--ppo_epochs",
    "epsilon": "--cliprange",
    "kl_coef": "--init_kl_coef",
    "max_completion_length": "--max_new_tokens",
    "response_length": "--max_new_tokens",
    "max_seq_length": "--max_length",
    "reward_funcs": "--reward_fn",
    "reward_model_path": "--reward_model_name_or_path",
    "center_rewards_coefficient": "--center",
    "bf16": "--torch_dtype bfloat16",
    "fp16": "--torch_dtype float16",
    "dtype": "--torch_dtype",
    "lora_r": "--lora_rank",
    "lora_target_modules": "--target_modules",
    "lora_modules_to_save": "--modules_to_save",
    "dataset_config": "--dataset_config_name",
    "warmup_ratio": "--warmup_steps",
    "eval_strategy": "--eval_steps",
    "save_strategy": "--save_steps",
    "per_device_eval_batch_size": "--micro_batch_tokens",
    "resume_from_checkpoint": "--resume",
    "torch_compile": "--compile",
    "deepspeed": "--shard_optimizer",
}
ALWAYS_ON = "packing padding_free use_liger_kernel completion_only_loss assistant_only_loss".split()
BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
# A flag on the command line also clears its alternatives, where the config file gave those.
DISPLACES = {
    "num_train_epochs": ["max_steps"],
    "batch_size": ["per_device_train_batch_size"],
    "per_device_train_batch_size": ["batch_size"],
    "train_file": ["dataset_name", "dataset_config_name"],
    "dataset_name": ["train_file", "dataset_config_name"],
    "model_name_or_path": ["tokenizer_name_or_path"],
    "reward_model_name_or_path": ["reward_fn", "reward_weights"],
    "reward_fn": [
        "reward_model_name_or_path",
        "reward_weights",
        "reward_label",
        "reward_input",
        "reward_as_probability",
    ],
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


class KeepLast(argparse.Action):
    """Stores a flag's value, and says so if that replaces one given before."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        if (earlier := getattr(namespace, self.dest, value)) != value:
            notice(f"--{self.dest} is given more than once: {value} replaces {earlier}")
        setattr(namespace, self.dest, value)


def declared(cls: type) -> dict[str, tuple[type, dict[str, Any]]]:
    """Each flag's group and rules, from the class that first declared it."""
    found: dict[str, tuple[type, dict[str, Any]]] = {}
    for base in reversed(cls.__mro__):
        for name in inspect.get_annotations(base):
            if name not in ("given", "_") and dataclasses.is_dataclass(base):
                rules = dict(base.__dataclass_fields__[name].metadata)
                group, inherited = found.get(name, (base, {}))
                found[name] = (group, inherited | rules)
    return found


def convert(kind: type, rules: dict[str, Any], text: str) -> Any:
    if kind is bool:
        if text.lower() not in ("true", "false", "1", "0", "yes", "no"):
            raise argparse.ArgumentTypeError(f"takes true or false, not {text!r}")
        return text.lower() in ("true", "1", "yes")
    try:
        value = kind(text)
    except ValueError:
        expected = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"takes {expected}, not {text!r}") from None
    if kind is float and not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"must be finite, not {text}")
    for rule, holds in BOUNDS.items():
        if rule in rules and not holds(value, rules[rule]):
            bound = f"{rule.replace('_', ' ')} {rules[rule]}"
            raise argparse.ArgumentTypeError(f"must be {bound}, not {text}")
    return value


def build_parser(cls: type) -> Parser:
    parser = Parser(
        description=inspect.getdoc(sys.modules.get(cls.__module__)),
        usage="%(prog)s [--config FILE.toml] [--flag VALUE ...]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", action=KeepLast, help="a TOML file of flags, or demo; flags override it"
    )
    for name in RETIRED:
        parser.add_argument(f"--{name}", nargs="?", help=argparse.SUPPRESS)
    groups: dict[type, Any] = {}
    defaults, hints = cls(), typing.get_type_hints(cls)
    for name, (group, rules) in declared(cls).items():
        if group not in groups:
            groups[group] = parser.add_argument_group(inspect.getdoc(group))
        kind = (typing.get_args(hints[name]) or [hints[name]])[0]  # list[X], X | None or X
        options: dict[str, Any] = {
            "metavar": {int: "N", float: "X", bool: "BOOL"}.get(kind, "TEXT")
        }
        if typing.get_origin(hints[name]) is list:
            options["nargs"] = "*"
        if kind is bool:
            options |= {"nargs": "?", "const": True}
        if "choices" in rules:
            options = {"choices": rules["choices"]}
        if rules.get("repeatable"):
            options.setdefault("nargs", "+")
        default = getattr(defaults, name)
        unset = default in (None, "", []) or (default == 0 and rules.get("at_least") == 1)
        text = f"{rules.get('help', '')} (default: {'unset' if unset else default})"
        spellings = [f"--{spelling}" for spelling in [name, *rules.get("aliases", [])]]
        groups[group].add_argument(
            *spellings,
            action="extend" if rules.get("repeatable") else KeepLast,
            type=functools.partial(convert, kind, rules),
            help=text.replace("%", "%%"),
            **options,
        )
    return parser


def advice(flag: str, known: list[str]) -> str:
    if flag[2:] in ALWAYS_ON:
        return "That is always on here, so drop it."
    if ours := TRL_FLAGS.get(flag[2:]):
        elsewhere = "" if ours.split()[0] in known else ", which this script does not take"
        return f"That is TRL's, and ours is {ours}{elsewhere}."
    return f"Did you mean {difflib.get_close_matches(flag, known, n=1, cutoff=0)[0]}?"


def read_words(parser: Parser, words: list[str]) -> dict[str, Any]:
    known, spelt = list(parser._option_string_actions), []
    for word in words:
        name, equals, value = word.partition("=")
        if name.startswith("--") and name[2:3].isalpha():
            name = "--" + name[2:].replace("-", "_")
            if name not in known:
                raise UserError(f"unknown flag {name}. {advice(name, known)} See --help.")
        spelt.append(name + equals + value)
    return vars(parser.parse_args(spelt))


def read_entry(parser: Parser, key: str, values: list[Any]) -> dict[str, Any]:
    """One value at a time, joined to its key, so that one such as "---" is not taken for a flag."""
    words = [f"--{key}={value}" for value in values] or [f"--{key}"]
    [(name, setting)] = read_words(parser, words[:1]).items()
    for word in words[1:]:
        if not isinstance(setting, list):
            raise UserError(f"{key} takes one value. Do not give it a list.")
        setting += read_words(parser, [word])[name]
    return {name: setting}


def beside(config: Path, spec: str) -> str:
    """The path relative to the config file's folder, if it is found there."""
    file = spec.rsplit(":", 1)[0]
    found = (config.parent / file).exists() or glob(file, root_dir=config.parent, recursive=True)
    return str(config.parent / spec) if spec and found else spec


def read_config(parser: Parser, cls: type, path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read --config {path}: {error}. Give a TOML file.") from None
    settings: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            raise UserError(f"{path} has a table [{key}]. Write every flag at the top level.")
        try:
            settings |= read_entry(parser, key, value if isinstance(value, list) else [value])
        except UserError as error:
            raise UserError(f"in {path}: {error}") from None
    for name, (_, rules) in declared(cls).items():
        if rules.get("path") and (value := settings.get(name)):
            several = isinstance(value, list)
            settings[name] = [beside(path, x) for x in value] if several else beside(path, value)
    if settings.pop("config", None):
        notice(f"config in {path} has no effect: one file cannot include another")
    return settings


def expand_home(value: Any) -> Any:
    """No shell expands ~ in a config file."""
    if isinstance(value, list):
        return list(map(expand_home, value))
    return os.path.expanduser(value) if isinstance(value, str) else value


def parse(cls: type[F], argv: list[str], demo: str | None = None) -> F:
    """`demo` names the bundled settings that an empty command line, or `--config demo`, runs."""
    parser = build_parser(cls)
    typed = read_words(parser, ["--config", "demo"] if demo and not argv else argv)
    config, from_file = typed.pop("config", None), {}
    if demo and config == "demo":
        config = DEMOS / f"{demo}.toml"
        notice(f"running the demo, {config}. See --help to train on your own data.")
    if config:
        from_file = read_config(parser, cls, Path(config))

    rewards = {"reward_fn", "reward_model_name_or_path"}
    if rewards & typed.keys() and any(
        from_file.get(x) not in (None, typed.get(x)) for x in rewards
    ):
        notice(f"the reward on the command line replaces that of {config}")
    # If both kinds of reward are typed, they add up, and neither clears anything in the config.
    alternatives = typed.keys() - rewards if rewards <= typed.keys() else typed
    displaced = {other for name in alternatives for other in DISPLACES.get(name, [])}
    settings = {name: x for name, x in from_file.items() if name not in displaced} | typed
    if "num_train_epochs" in settings:
        settings.setdefault("max_steps", None)

    if settings.get("optim", "adamw_torch") not in ("adamw_torch", "adamw_torch_fused"):
        raise UserError(
            f"--optim {settings['optim']}: the optimizer is always AdamW. Drop the flag."
        )
    if str(settings.get("do_train")).lower() in ("false", "0", "no"):
        raise UserError("--do_train false: to evaluate and not train, give --max_steps 0.")
    for name in RETIRED:
        if settings.pop(name, False) is not False:
            notice(f"--{name} is accepted for old command lines and has no effect")
    for name, (_, rules) in declared(cls).items():
        if name not in settings:
            continue
        if rules.get("commas"):
            settings[name] = [p.strip() for p in ",".join(settings[name]).split(",") if p.strip()]
        if rules.get("path") or rules.get("model") or name.endswith(PATH_NAMES):
            settings[name] = expand_home(settings[name])
        if rules.get("path") and rules.get("repeatable") and len(settings[name]) == 1:
            [settings[name]] = settings[name]  # programs expect a lone path as a string
    args = cls(given=frozenset(settings), **settings)
    args.check()
    return args
