"""SVAMP (Patel et al. 2021, arXiv 2103.07191): its rows, its checker, and a rule with no model.

As in that paper, training has the problems of MAWPS (Koncel-Kedziorski et al. 2016) and ASDiv-A
(Miao et al. 2020, CC BY-NC 4.0), and the test has SVAMP's. docs/svamp.md has the rules.
"""

import csv
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.request import urlretrieve

from rlhf import UserError
from rlhf.checkers import calculate

Row = dict[str, Any]
SOURCE = (
    "https://raw.githubusercontent.com/arkilpatel/SVAMP/689d7ccac74b9983a2ac7cc3b264f441b99e7c53"
)
TEST, TRAIN = "SVAMP.json", "data/mawps-asdiv-a_svamp/train.csv"
SHA256 = {
    TEST: "5be77703a6d891ae476d7c082787ad361392aa02453b132516cdd5f4e7934e3e",
    TRAIN: "c761cdc6390a67a285c6c346a2931f61bc8f47430eceaeb123cc3d0263efa821",
}
# A model parks its attention on the first token, and cannot read it. So no number may come first.
PROMPT = "Problem: {}\nCalculation:"
TUNING = slice(None, None, 5)  # the only test problems by which anything may be chosen


def download(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in SHA256:
        if not (path := folder / Path(name).name).exists():
            try:
                urlretrieve(f"{SOURCE}/{name}", path.with_suffix(".partial"))
            except OSError as error:
                raise UserError(
                    f"cannot download {SOURCE}/{name} ({error}). Give --data a folder that has it."
                ) from None
            path.with_suffix(".partial").rename(path)
    return folder


def read(folder: Path, name: str) -> str:
    """The file in `folder` that has the published checksum, whatever it is called there."""
    for path in sorted(folder.rglob(f"*{Path(name).suffix}")):
        if hashlib.sha256(content := path.read_bytes()).hexdigest() == SHA256[name]:
            return content.decode()
    raise UserError(
        f"no file in {folder} has the checksum of {name}. Put {SOURCE}/{name} there, unchanged."
    )


def as_written(number: str) -> str:
    return number.removesuffix(".0")


def infix(tokens: Iterator[str], outer: bool = True) -> str:
    """From prefix form: * - 10 2 4 becomes (10 - 2) * 4."""
    token = next(tokens)
    if token not in ("+", "-", "*", "/"):
        return as_written(token)
    text = f"{infix(tokens, outer=False)} {token} {infix(tokens, outer=False)}"
    return text if outer else f"({text})"


def filled(text: str, numbers: str) -> str:
    """The training file has number0, number1, … in the place of its numbers."""
    return re.sub(r"number(\d+)", lambda found: as_written(numbers.split()[int(found[1])]), text)


def untokenised(text: str) -> str:
    text = re.sub(r" ?’ ", "'", text)
    text = re.sub(r" (?=[.,?!%;:]|'s\b|n't\b|'ll\b|'re\b|'ve\b)|(?<=\$) ", "", text)
    return re.sub(r"(^|[.?!] )([a-z])", lambda found: found[1] + found[2].upper(), text)


def solved(problem: str, calculation: str) -> Row:
    return {"prompt": PROMPT.format(problem), "completion": f" {calculation}"}


def training_problems(folder: Path) -> tuple[list[Row], Counter[str]]:
    """Rows with a prompt, its calculation and its result; and how many were left out, and why."""
    problems, left_out = dict[str, Row](), Counter[str]()
    for row in csv.DictReader(read(folder, TRAIN).splitlines()):
        question = untokenised(filled(row["Question"], row["Numbers"]))
        calculation = infix(iter(filled(row["Equation"], row["Numbers"]).split()))
        key, result = " ".join(re.findall(r"\w+", question.lower())), float(row["Answer"])
        if not gives(calculation, result):
            left_out["the equation does not give the answer"] += 1
        elif key in problems:
            left_out["the question is a repeat"] += 1
        else:
            problems[key] = solved(question, calculation) | {"result": result}
    return list(problems.values()), left_out


def svamp_problems(folder: Path) -> list[Row]:
    return [
        {"prompt": PROMPT.format(f"{row['Body']} {row['Question']}"), "result": row["Answer"]}
        for row in json.loads(read(folder, TEST))
    ]


def gives(answer: str, result: float) -> bool:
    """Whether the answer's last line is a calculation of `result`, to a thousandth."""
    try:
        value = calculate(answer.strip().rpartition("\n")[2])
    except ValueError:  # it is no calculation
        return False
    return math.isclose(value, result, rel_tol=0, abs_tol=1e-3)


def correct(completions: list[str], result: list[float]) -> list[float]:
    return [float(gives(text, want)) for text, want in zip(completions, result, strict=True)]


def without_a_model(prompt: str) -> str:
    """The difference of the last two numbers."""
    numbers = sorted(re.findall(r"\d+(?:\.\d+)?", prompt)[-2:], key=float, reverse=True)
    return " - ".join(numbers)
