"""Find the planted bug from its curves.

python -m course.bugs 1             # run the faulty copy of a script, and draw its curves
python -m course.bugs 1 --check     # once you have fixed the copy
"""

import argparse
import sys
from pathlib import Path

from course.bugs.spoilers import MYSTERIES
from course.exact import CASES
from course.lab import SCRIPTS, Lab, edited_copy, logged
from course.plots import draw


def your_copy(lab: Lab, number: int) -> Path:
    """The faulty copy. It is written only once, so that your changes to it stay."""
    mystery = MYSTERIES[number]
    algorithm, folder = CASES[mystery.case].algorithm, lab.folder.parent / f"bug-{number}"
    copy = folder / Path(SCRIPTS[algorithm][0]).name
    return copy if copy.exists() else edited_copy(algorithm, mystery.edit, folder)


def draw_curves(lab: Lab, number: int) -> None:
    mystery, copy = MYSTERIES[number], your_copy(lab, number)
    algorithm = CASES[mystery.case].algorithm
    runs = {
        "healthy": lab.train(algorithm),
        "your copy": lab.train(algorithm, copy.parent.name, copy),
    }
    panels = {
        metric: {label: [logged(run, metric)] for label, run in runs.items()}
        for metric in mystery.metrics
    }
    draw(panels, copy.parent / "curves.png")
    print(f"Fix {copy}, then run: python -m course.bugs {number} --check")


def is_mended(lab: Lab, number: int) -> bool:
    """Any change passes that brings the copy to the exact answer."""
    case, copy = CASES[MYSTERIES[number].case], your_copy(lab, number)
    distance = case.distance(lab, lab.train(case.algorithm, copy.parent.name, copy))
    fixed = distance < case.tolerance
    print(
        f"{'Fixed' if fixed else 'Not yet'}: {copy} ends {distance:.3f} from the exact answer, "
        f"and the limit is {case.tolerance}."
    )
    return fixed


def main() -> None:
    parser = argparse.ArgumentParser("python -m course.bugs", description=__doc__)
    parser.add_argument("number", type=int, choices=MYSTERIES)
    parser.add_argument("--check", action="store_true", help="see whether your copy is fixed")
    args = parser.parse_args()
    if args.check:
        sys.exit(0 if is_mended(Lab(), args.number) else 1)
    draw_curves(Lab(), args.number)
