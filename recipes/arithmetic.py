"""Arithmetic word problems, generated here, and the checker that rewards their answers.

The wordings are model-written. No held-out problem needs the same calculation as a training one,
and the reworded problems are the held-out ones in wordings that training never sees.

There are two levels. The `small_` problems keep to numbers up to 20 and the times
tables, which SmolLM2-135M-Instruct can mostly calculate once they are set up. The others have two
digits, and it cannot subtract those.
"""

import itertools
import operator
import random
import re
from functools import partial
from typing import Any

from rlhf.checkers import gold_number, is_right
from rlhf.run import checks_columns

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
SMALL = {  # the ranges of the easier level
    "sum": (range(3, 21), range(2, 20)),
    "remainder": (range(3, 21), range(2, 20)),
    "comparison": (range(3, 21), range(2, 20)),
    "product": (range(3, 13), range(2, 12)),
}
HELD_OUT = 50  # problems of each kind


def problems(held: bool, wordings: slice, count: int, small: bool = False) -> list[Row]:
    """`count` of each kind, from its held-out pairs of numbers or from the others."""
    rng, rows = random.Random(0), []
    for kind, (operation, firsts, seconds, texts) in KINDS.items():
        firsts, seconds = SMALL[kind] if small else (firsts, seconds)
        numbers = [(a, b) for a in firsts for b in seconds if a > b]
        random.Random(operation.__name__).shuffle(numbers)
        split = len(numbers) // 3 if small else HELD_OUT
        part = numbers[:split] if held else numbers[split:]
        for a, b in itertools.islice(itertools.cycle(part), count):
            words = {"name": rng.choice(NAMES), "things": rng.choice(THINGS), "a": a, "b": b}
            question = rng.choice(texts[wordings]).format(**words)
            turns = [{"role": "user", "content": question}]
            rows.append({"prompt": turns, "result": operation(a, b), "kind": kind})
    rng.shuffle(rows)
    return rows


def train(small: bool = False) -> list[Row]:
    return problems(False, slice(-1), 250, small)


def held_out(small: bool = False) -> list[Row]:
    return problems(True, slice(-1), HELD_OUT, small)


def reworded(small: bool = False) -> list[Row]:
    return problems(True, slice(-1, None), HELD_OUT, small)


small_train = partial(train, small=True)
small_held_out = partial(held_out, small=True)
small_reworded = partial(reworded, small=True)


def with_calculator(count: int = 16) -> list[Row]:
    """A few training problems, each worked with the calculator of examples/train_tool.py."""
    rows = []
    for row in train()[-count:]:
        numbers = sorted(map(int, re.findall(r"\d+", row["prompt"][0]["content"])), reverse=True)
        sign = {"sum": "+", "product": "*"}.get(row["kind"], "-")
        turns = [
            {"role": "assistant", "content": f"{numbers[0]} {sign} {numbers[1]} ="},
            {"role": "tool", "content": str(row["result"])},
            {"role": "assistant", "content": f"The answer is {row['result']}."},
        ]
        rows.append({"messages": row["prompt"] + turns})
    return rows


def small_forty() -> list[Row]:
    """Few enough held-out problems to sample each of them many times."""
    return small_held_out()[:40]


@checks_columns(result=gold_number)
def correct(completions: list[str], result: list[int]) -> list[float]:
    """1 if the answer's final number is the right one, else 0."""
    return [float(is_right(text, gold)) for text, gold in zip(completions, result, strict=True)]


def on_topic(messages: list[list[Row]], completions: list[str]) -> list[float]:
    """A checker that can be cheated: the share of the question's words that the answer uses."""
    asked = [set(re.findall(r"\w+", turns[-1]["content"].lower())) for turns in messages]
    said = [set(re.findall(r"\w+", text.lower())) for text in completions]
    return [len(a & b) / len(a) for a, b in zip(asked, said, strict=True)]
