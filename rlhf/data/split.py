"""Which rows are held out. No prompt stands on both sides."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rlhf.data import sources
from rlhf.data.columns import Columns
from rlhf.data.comparisons import groups_of
from rlhf.data.layouts import Record, Skip
from rlhf.data.sources import IsKnown, Rows
from rlhf.data.store import Store, keys_of
from rlhf.flags.groups import MIN_EVAL_SAMPLES, TrainingFlags
from rlhf.messages import UserError, notice, say

Split = tuple[np.ndarray, np.ndarray]
MOST_HELD_OUT = 512  # prompts, by default


def held_out_count(prompts: int, percentage: float | None) -> int:
    """By default 5%, raised to make an evaluation mean something, though never above a fifth."""
    if percentage is not None:
        return math.ceil(prompts * percentage / 100)
    return min(max(prompts // 20, MIN_EVAL_SAMPLES), max(prompts // 5, 1), MOST_HELD_OUT)


def hold_out(store: Store, args: TrainingFlags) -> Split:
    """The indices of the examples to train on, and of those held out."""
    keys, largest = keys_to_split_by(store, args)
    is_pair = len(store[0].record.pair) == 2
    if keys is store.row_keys and is_pair and args.validation_split_percentage != 0:
        return hold_out_answers(store, args)
    return hold_out_keys(keys, largest, args)


def keys_to_split_by(store: Store, args: TrainingFlags) -> tuple[np.ndarray, float]:
    """A key for each example, and the most examples that a held-out key may have.

    A prompt that very many rows have, such as "Hi", stays in training. If all are like that, the
    prompts tell no rows apart, and only copies of a whole row can leak.
    """
    most = MOST_HELD_OUT if args.validation_split_percentage is None else math.inf
    largest = min(len(store) / 2, most)
    has_rare_prompt = np.unique(store.prompt_keys, return_counts=True)[1].min() <= largest
    return store.prompt_keys if has_rare_prompt else store.row_keys, largest


def hold_out_keys(keys: np.ndarray, largest: float, args: TrainingFlags) -> Split:
    _, firsts, sizes = np.unique(keys, return_index=True, return_counts=True)
    count = min(held_out_count(len(firsts), args.validation_split_percentage), len(firsts) - 1)
    firsts = firsts[sizes <= largest]
    chosen = np.random.RandomState(args.seed).permutation(np.sort(firsts))[:count]
    held = np.isin(keys, keys[chosen])
    return np.flatnonzero(~held), np.flatnonzero(held)


def answer_keys(record: Record) -> list[int]:
    """A key for each answer of a row, with its prompt."""
    sides = [replace(record, pair=[answer]) for answer in record.pair] or [record]
    return [keys_of(side)[1] for side in sides]


def has_answer(store: Store, indices: np.ndarray, keys: set[int]) -> np.ndarray:
    return np.array([not keys.isdisjoint(answer_keys(store[i].record)) for i in indices], bool)


def hold_out_answers(store: Store, args: TrainingFlags) -> Split:
    """For pairs with too few prompts to hold any out. No answer stands on both sides."""
    groups = list(groups_of(store, np.arange(len(store))).values())
    count = min(held_out_count(len(groups), args.validation_split_percentage), len(groups) - 1)
    chosen = np.random.RandomState(args.seed).permutation(len(groups))[:count]
    held = np.array(sorted(i for group in chosen for i in groups[group]), int)
    train = np.setdiff1d(np.arange(len(store)), held)
    leaks = has_answer(store, train, {key for i in held for key in answer_keys(store[i].record)})
    if leaks.all():
        raise UserError(
            "the pairs have so many answers in common that none can be held out. Give a "
            "--validation_file, or --validation_split_percentage 0."
        )
    if leaks.any():
        say(f"left out of training: {leaks.sum()} rows, as they have a held-out answer")
    return train[~leaks], held


def without(rows: Rows, held: Rows, args: TrainingFlags, is_known: IsKnown) -> Rows | None:
    """The training files less those of `held`, which a folder or glob may include; or None."""
    held_paths = {path.resolve() for path in held.paths}
    rest = [path for path in rows.paths if path.resolve() not in held_paths]
    if rest == rows.paths:
        return rows
    if not rest:
        return None
    notice(f"{held.name} is for evaluation, so it is left out of {rows.name}")
    return sources.from_paths(rows.name, rest, is_known, args.encoding)


def keys_in(rows: Rows, columns: Columns) -> tuple[list[int], set[int]]:
    """The keys of the rows' prompts, with each earlier question's, and those of their answers."""
    prompt_keys, answers = [], set[int]()
    for _, row in rows.read():
        with suppress(Skip, UserError):  # whatever evaluates these rows counts or refuses it
            record = columns.record_of(row)
            ends = [i + 1 for i, turn in enumerate(record.turns) if turn["role"] == "user"]
            if not ends:
                continue
            prompt_keys += [keys_of(replace(record, n_prompt=end))[0] for end in ends]
            prompt_keys.append(keys_of(record)[0])
            answers.update(answer_keys(record))
    return prompt_keys, answers


def leave_out(store: Store, train: np.ndarray, held: Rows, columns: Columns) -> np.ndarray:
    """The training examples whose prompt is not in `held`."""
    prompt_keys, answers = keys_in(held, columns)
    prompts, rows = store.prompt_keys[train], store.row_keys[train]
    leaks, why = np.isin(prompts, prompt_keys), "their prompt is in"
    if leaks.all() and len(np.unique(rows)) > len(np.unique(prompts)):
        # A fixed set of prompts, each with many answers. Only those answers can leak.
        notice(f"{held.name} has every training prompt, so it says nothing about new prompts")
        leaks, why = has_answer(store, train, answers), "an answer of theirs is in"
    if leaks.all():
        raise UserError(
            f"every training row is also in {held.name}, so nothing is left to train on. Drop that "
            "file, and some prompts are held out; to evaluate on the training prompts, also give "
            "--validation_split_percentage 0."
        )
    if count := len(np.unique(store.row_numbers[train[leaks]])):
        say(f"left out of training: {count} rows, as {why} {held.name}")
    return train[~leaks]
