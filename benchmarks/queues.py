"""A task written after the defaults were chosen: who stands in the queue after one change?

The wordings are model-written.
"""

import random
from typing import Any

Row = dict[str, Any]
NAMES = "Ann Ben Dan Eve Joe Kim Lee Max Pat Ray Sam Tom".split()


def change(rng: random.Random, queue: list[str]) -> tuple[str, list[str]]:
    """What happens, and the queue afterwards."""
    one, other = rng.sample(queue, 2)
    new = rng.choice([name for name in NAMES if name not in queue])
    rest = [name for name in queue if name != one]
    outcomes = {
        f"{one} leaves": rest,
        f"{new} joins at the back": [*queue, new],
        f"{one} moves to the front": [one, *rest],
        f"{new} replaces {one}": [new if name == one else name for name in queue],
        f"{one} swaps with {other}": [{one: other, other: one}.get(name, name) for name in queue],
    }
    return rng.choice(list(outcomes.items()))


def pairs(count: int, seed: str) -> list[Row]:
    """A rejected answer is the queue after some other change."""
    rng, rows = random.Random(seed), list[Row]()
    while len(rows) < count:
        queue = rng.sample(NAMES, rng.choice([3, 4]))
        (event, right), (_, wrong) = change(rng, queue), change(rng, queue)
        if right != wrong:
            prompt = f"Queue: {' '.join(queue)}. {event}. Queue now?"
            rows.append({"prompt": prompt, "chosen": " ".join(right), "rejected": " ".join(wrong)})
    return rows


def train() -> list[Row]:
    return pairs(200, "train")


def many() -> list[Row]:
    """Enough for SFT to be mostly right."""
    unseen = {row["prompt"] for row in held_out()}
    return [row for row in pairs(400, "many") if row["prompt"] not in unseen]


def more() -> list[Row]:
    """For the scripts that start from an SFT model, which has seen other rows."""
    return pairs(200, "more")


def held_out() -> list[Row]:
    seen = {row["prompt"] for row in train() + more()}
    return [row for row in pairs(400, "held out") if row["prompt"] not in seen][:300]


def held_out_pairs() -> list[Row]:
    return held_out()[:100]


def correct(completions: list[str], chosen: list[str]) -> list[float]:
    return [float(text.strip() == want) for text, want in zip(completions, chosen, strict=True)]
