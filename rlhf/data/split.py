"""Which rows are held out. No prompt stands on both sides."""

import math

import numpy as np

from rlhf.data import sources
from rlhf.data.sources import IsKnown, Rows
from rlhf.data.store import Store
from rlhf.flags.groups import MIN_EVAL_SAMPLES, TrainingFlags
from rlhf.messages import notice

MOST_HELD_OUT = 512  # prompts, by default


def held_out_count(prompts: int, percentage: float | None) -> int:
    """By default 5%, raised to make an evaluation mean something, though never above a fifth."""
    if percentage is not None:
        return math.ceil(prompts * percentage / 100)
    return min(max(prompts // 20, MIN_EVAL_SAMPLES), max(prompts // 5, 1), MOST_HELD_OUT)


def hold_out(store: Store, args: TrainingFlags) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the examples to train on, and of those held out."""
    percentage, keys = args.validation_split_percentage, store.row_numbers
    largest = float(len(store))  # the examples that one key may have, and be held out
    if args.data_version > 2:  # a prompt that very many rows have, such as "Hi", stays in training
        largest = min(len(store) / 2, MOST_HELD_OUT if percentage is None else math.inf)
        keys = store.prompt_keys
        if np.unique(keys, return_counts=True)[1].min() > largest:
            keys = store.row_keys  # the prompts tell no rows apart, so only copies can leak
    _, firsts, sizes = np.unique(keys, return_index=True, return_counts=True)
    count = min(held_out_count(len(firsts), percentage), len(firsts) - 1)
    firsts = firsts[sizes <= largest]
    chosen = np.random.RandomState(args.seed).permutation(np.sort(firsts))[:count]
    held = np.isin(keys, keys[chosen])
    return np.flatnonzero(~held), np.flatnonzero(held)


def without(rows: Rows, held: Rows, args: TrainingFlags, is_known: IsKnown) -> Rows | None:
    """The training files less those of `held`, which a folder or glob may include; or None."""
    held_paths = {path.resolve() for path in held.paths}
    rest = [path for path in rows.paths if path.resolve() not in held_paths]
    if rest == rows.paths or args.data_version < 3:
        return rows
    if not rest:
        return None
    notice(f"{held.name} is for evaluation, so it is left out of {rows.name}")
    return sources.from_paths(rows.name, rest, is_known, args.encoding)


def report_overlap(store: Store, train: np.ndarray, held: Store) -> None:
    def rows_among(own: np.ndarray, theirs: np.ndarray) -> int:
        return len(np.unique(store.row_numbers[train][np.isin(own[train], theirs)]))

    if same_prompt := rows_among(store.prompt_keys, held.prompt_keys):
        notice(
            f"{same_prompt} training rows have a held-out prompt, and "
            f"{rows_among(store.row_keys, held.row_keys)} are copies of a held-out row, so the "
            "evaluation may flatter the model. Remove them from one side."
        )
