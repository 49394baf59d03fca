"""Fill a dataclass of flags from its defaults, then a TOML file, then the command line."""

import argparse
import difflib
import functools
import inspect
import sys
import tomllib
import typing
from glob import glob
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from rlhf.flags.base import Flags
from rlhf.flags.values import (
    ALTERNATIVES,
    PACKAGE,
    complete,
    convert,
    declared,
    find_path,
    is_shared,
    kind_of,
)
from rlhf.messages import UserError, notice

F = TypeVar("F", bound=Flags)

DEMOS = PACKAGE / "demo"
RETIRED = ["model_type", "device_map", "use_fast_tokenizer", "do_train", "do_eval"]
RETIRED += ["overwrite_cache", "min_target_length", "optim"]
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
# A flag on the command line also clears these, where the config file gave them.
OTHER_DATA = ["dataset_config_name", "validation_file", "eval_prompts_file"]
DISPLACES = ALTERNATIVES | {
    "batch_size": ["per_device_train_batch_size"],
    "train_file": ["dataset_name", *OTHER_DATA],
    "dataset_name": ["train_file", *OTHER_DATA],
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
# --help shows these and the script's own flags: the inputs, and the length of the run.
COMMON = """model_name_or_path train_file validation_file dataset_name preview reward_fn
    reward_model_name_or_path max_steps num_train_epochs batch_size learning_rate use_peft
    max_new_tokens temperature output_dir resume""".split()


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


class KeepLast(argparse.Action):
    """Stores a flag's value, and says so if that replaces one given before."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        if (earlier := getattr(namespace, self.dest, value)) != value:
            notice(f"--{self.dest} is given more than once: {value} replaces {earlier}")
        setattr(namespace, self.dest, value)


def argument(kind: type, rules: dict[str, Any], text: str) -> Any:
    try:
        return convert(kind, rules, text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def build_parser(cls: type, show_all: bool) -> Parser:
    parser = Parser(
        description=inspect.getdoc(sys.modules.get(cls.__module__)),
        usage="%(prog)s [--config RECIPE] [--flag VALUE ...]",
        formatter_class=functools.partial(
            argparse.RawDescriptionHelpFormatter, max_help_position=36, width=120
        ),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--help-all", "--help_all", action="help", help="show every flag")
    parser.add_argument(
        "--config", action=KeepLast, help="a TOML file of flags, a bundled recipe's name, or demo"
    )
    for name in RETIRED:
        parser.add_argument(f"--{name}", nargs="?", help=argparse.SUPPRESS)
    groups: dict[str | None, Any] = {}
    defaults, hints = cls(), typing.get_type_hints(cls)
    for name, (group, rules) in declared(cls).items():
        is_own = not is_shared(group)
        title = inspect.getdoc(group) if show_all or is_own else "common settings"
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        kind = kind_of(hints[name])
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
        options["action"] = "extend" if rules.get("repeatable") else KeepLast
        options |= {"type": functools.partial(argument, kind, rules), "dest": name}

        default, aliases = getattr(defaults, name), [f"--{x}" for x in rules.get("aliases", [])]
        unset = default in (None, "", []) or (default == 0 and rules.get("at_least") == 1)
        text = rules.get("help", "")
        if not unset:
            text += f" (default: {getattr(default, '__name__', default)})"
        text += f"; also {', '.join(aliases)}" if aliases and show_all else ""
        shown = text.replace("%", "%%") if show_all or is_own or name in COMMON else None
        groups[title].add_argument(f"--{name}", help=shown or argparse.SUPPRESS, **options)
        if aliases:
            groups[title].add_argument(*aliases, help=argparse.SUPPRESS, **options)
    return parser


def advice(flag: str, known: list[str]) -> str:
    if flag[2:] in ALWAYS_ON:
        return "That is always on here, so drop it."
    if ours := TRL_FLAGS.get(flag[2:]):
        elsewhere = "" if ours.split()[0] in known else ", which this script does not take"
        return f"That is TRL's, and ours is {ours}{elsewhere}."
    near = difflib.get_close_matches(flag[2:], [name[2:] for name in known], n=1, cutoff=0.7)
    return f"Did you mean --{near[0]}?" if near else "This script has no flag like it."


def read_words(parser: Parser, words: list[str]) -> dict[str, Any]:
    known, spelt = list(parser._option_string_actions), []
    for word in words:
        name, equals, value = word.partition("=")
        if name.startswith("--") and name[2:3].isalpha():
            name = "--" + name[2:].replace("-", "_")
            if name not in known:
                raise UserError(f"unknown flag {name}. {advice(name, known)} See --help-all.")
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


def find_config(name: str) -> Path:
    """A file or, failing that, the bundled recipe of this name."""
    for spec in (name, f"recipes/{name.removesuffix('.toml')}.toml"):
        if (path := Path(find_path(spec))).is_file():
            return path
    folders = (PACKAGE / "recipes", PACKAGE.parent / "recipes")
    recipes = sorted(path.stem for folder in folders for path in folder.glob("*.toml"))
    raise UserError(f"cannot read --config {name}. Give a TOML file, or {', '.join(recipes)}.")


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


def parse(cls: type[F], argv: list[str], demo: str | None = None) -> F:
    """`demo` names the bundled settings that an empty command line, or `--config demo`, runs."""
    parser = build_parser(cls, show_all=bool({"--help-all", "--help_all"} & set(argv)))
    typed = read_words(parser, ["--config", "demo"] if demo and not argv else argv)
    config, from_file = typed.pop("config", None), {}
    if demo and config == "demo":
        config = DEMOS / f"{demo}.toml"
        notice(f"running the demo, {config}. See --help to train on your own data.")
    if config:
        from_file = read_config(parser, cls, find_config(str(config)))

    rewards = {"reward_fn", "reward_model_name_or_path"}
    if rewards & typed.keys() and any(
        from_file.get(x) not in (None, typed.get(x)) for x in rewards
    ):
        notice(f"the reward on the command line replaces that of {config}")
    # If both kinds of reward are typed, they add up, and neither clears anything in the config.
    alternatives = typed.keys() - rewards if rewards <= typed.keys() else typed
    displaced = {other for name in alternatives for other in DISPLACES.get(name, [])}
    settings = {name: x for name, x in from_file.items() if name not in displaced} | typed

    if settings.get("optim", "adamw_torch") not in ("adamw_torch", "adamw_torch_fused"):
        raise UserError(
            f"--optim {settings['optim']}: the optimizer is always AdamW. Drop the flag."
        )
    if str(settings.get("do_train")).lower() in ("false", "0", "no"):
        raise UserError("--do_train false: to evaluate and not train, give --max_steps 0.")
    for name in RETIRED:
        if settings.pop(name, False) is not False:
            notice(f"--{name} is accepted for old command lines and has no effect")
    args = cls(**settings)
    complete(args)
    return args
