"""Is it better? Two sets of scored samples, compared prompt by prompt."""

import math
import statistics
from collections import defaultdict
from typing import Any

Row = dict[str, Any]  # with a `prompt`, a `completion` and a `reward`


def by_prompt(rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[str([row["prompt"], row.get("variant")])].append(row)
    return groups


def mean_reward(rows: list[Row]) -> float:
    return statistics.fmean(row["reward"] for row in rows)


def shorten(text: str, keep: slice) -> str:
    short = text[keep]
    return repr(short if short == text else f"…{short}" if keep.start else f"{short}…")


def shown(when: str, row: Row) -> str:
    notes = ", ".join(f"{name} {x:.3g}" for name, x in row.items() if isinstance(x, float))
    return f"{when:<8}{shorten(row['completion'], slice(200))}" + f"  ({notes})" * bool(notes)


def side_by_side(before: Row | None, after: Row) -> str:
    lines = [f"prompt  {shorten(after['prompt'], slice(-200, None))}"]
    lines += [shown("before", before)] if before else []
    return "\n".join([*lines, shown("after", after)])


def compare(before: list[Row], after: list[Row], show: int) -> str:
    """Each prompt counts once, by its samples' mean. Pairing takes its difficulty out of the error.

    The two must share a prompt. `show` is how many of those that changed most to print.
    """
    old, new = by_prompt(before), by_prompt(after)
    gains = {p: mean_reward(new[p]) - mean_reward(old[p]) for p in old if p in new}
    gains = {p: 0.0 if abs(x) < 1e-12 * abs(mean_reward(old[p])) else x for p, x in gains.items()}
    n, values = len(gains), list(gains.values())
    error = statistics.stdev(values) / math.sqrt(n) if n > 1 else math.nan
    wins, losses = sum(x > 0 for x in values), sum(x < 0 for x in values)

    sides = [[side[prompt] for prompt in gains] for side in (old, new)]
    rewards = [statistics.fmean(map(mean_reward, side)) for side in sides]
    lengths = [statistics.fmean(len(r["completion"]) for g in side for r in g) for side in sides]
    lines = [
        f"reward  {rewards[0]:.4g} → {rewards[1]:.4g}: a difference of "
        f"{statistics.fmean(values):+.3g} ± {error:.2g} (standard error), over {n} prompts",
        f"        {wins} wins, {n - wins - losses} ties, {losses} losses",
        f"length  {lengths[0]:.0f} → {lengths[1]:.0f} characters",
    ]
    if unpaired := len(old.keys() ^ new.keys()):
        lines.append(f"left out: {unpaired} prompts that only one side has")

    # Gains and losses take turns, so that the losses of a good run are seen too.
    ranked = sorted(gains, key=lambda prompt: -abs(gains[prompt]))
    better, worse = ([p for p in ranked if sign * gains[p] > 0] for sign in (1, -1))
    place = {prompt: i for kind in (better, worse) for i, prompt in enumerate(kind)}
    for prompt in sorted(ranked, key=lambda prompt: place.get(prompt, n))[:show]:
        sign = 1 if gains[prompt] >= 0 else -1
        first = min(old[prompt], key=lambda row: sign * row["reward"])
        last = max(new[prompt], key=lambda row: sign * row["reward"])
        lines += ["", side_by_side(first, last)]
    return "\n".join(lines)
