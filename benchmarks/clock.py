"""A task on which no default was tuned: when does it leave, on the 24-hour clock?

The wordings are model-written. Each note also names a second time, which is wrong.
"""

import random
from typing import Any

Row = dict[str, Any]
VEHICLES = "bus train ferry coach tram plane".split()
NOTES = [
    "The {vehicle} leaves at {time} and is back at {other}.",
    "We meet at {other}; our {vehicle} leaves at {time}.",
    "The {vehicle} now goes at {time}, not {other}.",
    "The {vehicle} was due at {other} but goes at {time}.",
]
ASK = " When does it leave, as HH:MM?"


def time_of_day(rng: random.Random) -> tuple[str, str]:
    """As a note writes it, and as an answer does."""
    hour, minute, half = rng.randint(1, 11), rng.randrange(0, 60, 5), rng.choice(["am", "pm"])
    return f"{hour}.{minute:02} {half}", f"{hour + 12 * (half == 'pm'):02}:{minute:02}"


def pairs(count: int, seed: str) -> list[Row]:
    """A rejected answer is the other time."""
    rng, rows = random.Random(seed), list[Row]()
    while len(rows) < count:
        (time, right), (other, wrong) = time_of_day(rng), time_of_day(rng)
        note = rng.choice(NOTES).format(vehicle=rng.choice(VEHICLES), time=time, other=other)
        if right != wrong:
            rows.append({"prompt": note + ASK, "chosen": right, "rejected": wrong})
    return rows


def train() -> list[Row]:
    return pairs(200, "train")


def many() -> list[Row]:
    """Enough for SFT to be mostly right. With 600 it makes no mistake for RL to act on."""
    return pairs(350, "many")


def more() -> list[Row]:
    """For the scripts that start from an SFT model, which has seen other rows."""
    return pairs(200, "more")


def held_out() -> list[Row]:
    return pairs(300, "held out")


def held_out_pairs() -> list[Row]:
    return held_out()[:100]


def correct(completions: list[str], chosen: list[str]) -> list[float]:
    return [float(text.strip() == want) for text, want in zip(completions, chosen, strict=True)]
