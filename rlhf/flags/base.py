"""How a flag is declared, and the base class of every group of flags."""

import importlib.util
from collections.abc import Callable, Collection
from dataclasses import FrozenInstanceError, dataclass, field
from typing import Any, Self

from rlhf.messages import UserError

RowSource = str | Collection[Any]  # from Python, also a list of rows or a `datasets.Dataset`
Function = str | Callable[..., Any]  # FILE.py:NAME or, from Python, the function itself


def flag(default: Any, help: str, **rules: Any) -> Any:
    """A dataclass field that is a command-line flag. These rules are understood:

    aliases       other names for the flag
    choices       the allowed values
    at_least, above, at_most, below
                  bounds on the value
    commas        a list may be typed as a,b
    repeatable    giving the flag again adds to its list
    path          a config file may give it relative to that file
    may_change    it may differ when a run resumes
    model         it names a model, whose weights must not change when a run resumes
    """
    metadata = {"help": help, **rules}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def function_name(function: Function) -> str:
    if isinstance(function, str):
        return function
    return getattr(function, "__name__", type(function).__name__)


def require(package: str, why: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UserError(f"{why} needs {package}. Install it with: pip install {package}")


@dataclass
class Flags:
    # Only resolving reads these. A flag that is given is kept, even if it equals its default.
    given: frozenset[str] = frozenset()
    # Each flag's value before and after resolving, so that a changed copy can resolve afresh.
    filled: dict[str, tuple[Any, Any]] = field(default_factory=dict, repr=False, compare=False)

    is_frozen = False  # true of the copy that `resolve` returns

    def __new__(cls, *values: Any, **named: Any) -> Self:
        flags = super().__new__(cls)
        vars(flags)["keywords"] = frozenset(named)
        return flags

    def __post_init__(self) -> None:
        keywords = vars(self).pop("keywords")
        if "given" not in keywords:  # else this is a copy, by `dataclasses.replace`
            self.given = keywords

    def __setattr__(self, name: str, value: Any) -> None:
        if self.is_frozen:
            raise FrozenInstanceError(f"set {name} in Args.check, or before calling resolve")
        super().__setattr__(name, value)

    def check(self) -> None:
        """Refuse contradictions, and fill in the defaults that depend on other flags."""

    def exclusive(self, *names: str) -> None:
        used = [f"--{name}" for name in names if getattr(self, name)]
        if len(used) > 1:
            raise UserError(f"{' and '.join(used)} contradict each other. Give only one of them.")
