"""An extraction task on which no default was tuned: the city and the date of a booking.

The wordings are model-written. Each note names a second city and a second date, which are wrong.
"""

import random
from typing import Any

Row = dict[str, Any]
CITIES = """Lyon Porto Graz Turku Cork Basel Split Ghent Bergen Malmo Leeds Bari Tartu Brno Kyoto
Perth Quito Accra Hanoi Dakar Austin Halifax Cusco Pune""".split()
MONTHS = """January February March April May June July August September October November
December""".split()
NOTES = [
    "We fly to {city} on {date}, and not to {other_city} on {other_date}.",
    "The trip to {other_city} on {other_date} is off. We go to {city} on {date} instead.",
    "On {other_date} I rang from {other_city} and booked {city} for {date}.",
    "Please change {other_city}, {other_date}, to {city}, {date}.",
    "{city} is confirmed for {date}; {other_city} had no room on {other_date}.",
    "I paid on {other_date}. On {date} the train leaves {other_city} for {city}.",
]
ASK = " Give the booking as CITY YYYY-MM-DD."


def date(rng: random.Random) -> tuple[str, str]:
    """As a note writes it, and as an answer does."""
    year, month, day = rng.randint(2020, 2029), rng.randint(1, 12), rng.randint(1, 28)
    name = MONTHS[month - 1]
    written = rng.choice([f"{day} {name} {year}", f"{name} {day}, {year}"])
    return written, f"{year}-{month:02}-{day:02}"


def pairs(count: int, seed: str) -> list[Row]:
    """A rejected answer has the other city or the other date."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        city, other_city = rng.sample(CITIES, 2)
        (written, right), (other_written, wrong) = date(rng), date(rng)
        words = {"city": city, "other_city": other_city, "other_date": other_written}
        note = rng.choice(NOTES).format(date=written, **words)
        rejected = rng.choice([f"{other_city} {right}", f"{city} {wrong}"])
        rows.append({"prompt": note + ASK, "chosen": f"{city} {right}", "rejected": rejected})
    return rows


def train() -> list[Row]:
    return pairs(200, "train")


def more() -> list[Row]:
    """For the scripts that start from the SFT model, which has seen those of `train`."""
    return pairs(200, "more")


def held_out() -> list[Row]:
    return pairs(100, "held out")


def correct(completions: list[str], chosen: list[str]) -> list[float]:
    return [float(text.strip() == want) for text, want in zip(completions, chosen, strict=True)]
