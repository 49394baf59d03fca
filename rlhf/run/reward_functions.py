"""Calling a user's reward function, and checking what it returns."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Set
from types import SimpleNamespace
from typing import Any, TypeVar

from rlhf.data import Prompt
from rlhf.flags.base import function_name
from rlhf.messages import UserError, notice
from rlhf.run.process import active
from rlhf.run.user_functions import call_each

F = TypeVar("F", bound=Callable[..., Any])
Scorer = Callable[[list[Prompt], list[str]], list[float]]
NOT_MESSAGES = (
    "`prompts` and `completions` are lists of strings here, not of messages as in TRL. To use a "
    "reward that was written for TRL, wrap it: reward = rlhf.run.from_trl(your_function)."
)


def from_trl(function: Callable[..., Any]) -> Callable[..., Any]:
    """A reward for TRL's GRPOTrainer, as one of ours. It gets the arguments that it gets there.

    Prompts and completions are messages unless the data has a `prompt` column of strings. Of
    `trainer_state` there are `global_step` and `max_steps`. The two logging hooks do nothing.
    """
    name = function_name(function)

    def reward(prompts: list[str], completions: list[str], messages: Any, **columns: Any) -> Any:
        texts: dict[str, Any] = {"prompts": prompts, "completions": completions}
        if not isinstance(columns.pop("prompt", [None])[0], str):
            answers = [[{"role": "assistant", "content": text}] for text in completions]
            texts = {"prompts": messages, "completions": answers}
        run = active.get()
        done, total = (run.progress.finished, run.total_steps) if run else (0, 0)
        offer: dict[str, Any] = {
            "trainer_state": SimpleNamespace(global_step=done, max_steps=total)
        }
        offer |= dict.fromkeys(["log_extra", "log_metric"], lambda *_, **__: None)
        return call_each(function, [columns | texts | offer], name, "fn(completions, **kwargs)")[0]

    # The names in a signature decide what a reward is given, and which columns count as used.
    own = inspect.signature(reward).parameters
    names = {*own, "completion_ids", *inspect.signature(function).parameters} - {"columns"}
    named = [inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY, default=None) for x in names]
    vars(reward)["__signature__"] = inspect.Signature([*named, own["columns"]])
    reward.__name__ = name
    return reward


def checks_columns(**readers: Callable[[Any], object]) -> Callable[[F], F]:
    """Marks a reward function: before training, each reader is tried on its column of every row.

    A ValueError from one refuses the data.
    """

    def mark(function: F) -> F:
        vars(function)["column_readers"] = readers
        return function

    return mark


def check_columns(function: Callable[..., Any], prompts: Iterable[Prompt]) -> None:
    readers, faults = getattr(function, "column_readers", {}), []
    for prompt in prompts if readers else []:
        columns = prompt.own_columns | prompt.columns
        for name, read in readers.items():
            try:
                read(columns.get(name))
            except ValueError as error:
                cause = error if name in columns else "it is missing. See --rename_columns"
                faults.append(f"`{name}` beside {prompt.turns[-1]['content']!r:.100}: {cause}")
    if faults:
        raise UserError(
            f"the reward cannot use {len(faults)} values. Fix or remove their rows. "
            f"The first is the {faults[0]}."
        )


def call_reward_fn(
    fn: Callable[..., Any],
    prompts: list[str],
    completions: list[str],
    columns: dict[str, list],
) -> list[Any]:
    """Call a reward function, and check what it returns."""
    given = columns | {"prompts": prompts, "completions": completions}
    called = f"the reward function {getattr(fn, '__name__', type(fn).__name__)}"
    try:
        [result] = call_each(fn, [given], called, "fn(prompts, completions, **columns)")
    except (TypeError, AttributeError) as error:
        if re.match("string indices must be|'str' object has no attribute 'get'", str(error)):
            notice(NOT_MESSAGES)
        raise
    ordered = not isinstance(result, Mapping | Set | str | bytes)  # a dict would give its keys
    try:
        scores = [x if x is None else float(x) for x in result] if ordered else []
    except (TypeError, ValueError):
        scores = []
    if len(scores) != len(prompts) or not all(x is None or math.isfinite(x) for x in scores):
        raise UserError(
            f"{called} returned {result!r:.200} for {len(prompts)} completions. It must return a "
            "list with one finite number for each, or None for those that it cannot judge."
        )
    return scores


def function_scorer(function: Callable[..., Any]) -> Scorer:
    named = inspect.signature(function).parameters

    def score(prompts: list[Prompt], completions: list[str]) -> list[float]:
        rows = []
        for prompt in prompts:
            asked = {name: x for name, x in prompt.on_request.items() if name in named}
            # A column of the data wins, unless it is the conversation that the prompt came from.
            rows.append(prompt.own_columns | asked | prompt.columns)
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        texts = [prompt.on_request["prompts"] for prompt in prompts]
        return call_reward_fn(function, texts, completions, columns)

    return score
