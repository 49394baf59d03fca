"""Arithmetic word problems, generated here, and the checker that rewards their answers.

The wordings are model-written. No held-out problem needs the same calculation as a training one.
`reworded` asks the held-out ones in wordings that training never sees.
"""

import itertools
import operator
import random
import re
from typing import Any

Row = dict[str, Any]
NAMES = "Ana Ben Chloe Dev Emma Farid Grace Hugo Ivy Jon Kim Leo".split()
THINGS = "apples books coins cards eggs marbles pencils shells stamps stickers".split()
KINDS = {  # an operation, the range of each number, and wordings, of which the last is held out
    "sum": (operator.add, range(10, 50), range(10, 50), [
        "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
        "One box holds {a} {things} and another holds {b}. How many {things} are there in all?",
        "On Monday {name} collected {a} {things}, and on Tuesday {b}. What is the total?",
    ]),
    "remainder": (operator.sub, range(20, 50), range(10, 50), [
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "A shop had {a} {things} and sold {b} of them. How many {things} does it still have?",
        "Out of {a} {things}, {b} went missing. What number remain?",
    ]),
    "comparison": (operator.sub, range(20, 50), range(10, 50), [
        "{name} has {a} {things} and a friend has {b}. How many more {things} does {name} have?",
        "{name} needs {a} {things} and has {b}. How many more {things} does {name} need?",
        "A big jar holds {a} {things}, and a small jar {b}. By how many do they differ?",
    ]),
    "product": (operator.mul, range(10, 30), range(2, 10), [
        "{name} has {b} bags with {a} {things} in each. How many {things} does {name} have?",
        "Each box holds {a} {things}. How many {things} are in {b} boxes?",
        "Every day for {b} days, {name} finds {a} {things}. What is the total?",
    ]),
}  # fmt: skip
HELD_OUT = 50  # problems of each kind


def problems(part: slice, wordings: slice, count: int) -> list[Row]:
    """`count` of each kind, from one part of its pairs of numbers."""
    rng, rows = random.Random(0), []
    for kind, (operation, firsts, seconds, texts) in KINDS.items():
        numbers = [(a, b) for a in firsts for b in seconds if a > b]
        random.Random(operation.__name__).shuffle(numbers)
        for a, b in itertools.islice(itertools.cycle(numbers[part]), count):
            words = {"name": rng.choice(NAMES), "things": rng.choice(THINGS), "a": a, "b": b}
            question = rng.choice(texts[wordings]).format(**words)
            turns = [{"role": "user", "content": question}]
            rows.append({"prompt": turns, "result": operation(a, b), "kind": kind})
    rng.shuffle(rows)
    return rows


def train() -> list[Row]:
    return problems(slice(HELD_OUT, None), slice(-1), 250)


def held_out() -> list[Row]:
    return problems(slice(HELD_OUT), slice(-1), HELD_OUT)


def reworded() -> list[Row]:
    return problems(slice(HELD_OUT), slice(-1, None), HELD_OUT)


def correct(completions: list[str], result: list[int]) -> list[float]:
    """1 if the last number in the answer is the right one, else 0."""
    found = [re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", "")) for text in completions]
    return [float(bool(x) and float(x[-1]) == want) for x, want in zip(found, result, strict=True)]
