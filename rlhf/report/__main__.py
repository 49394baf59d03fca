"""Show what runs did, on one page that opens offline: curves, samples, tokens and settings."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from rlhf.messages import UserError
from rlhf.report.runs import read_runs

OPENING = b"<!doctype html><!-- plain-rlhf report -->\n"  # marks a file that may be replaced


def write_report(folders: list[Path], output: Path, figures: Path | None = None) -> None:
    if not find_spec("matplotlib"):
        raise UserError(
            'the report needs matplotlib. In your clone of plain-rlhf, run: pip install ".[report]"'
        )
    from rlhf.report.charts import save_figures
    from rlhf.report.page import render

    if output.exists() and not is_replaceable(output):
        raise UserError(f"{output} exists and is not a report. Give another --output_file.")
    if figures and figures.exists() and any(figures.iterdir()):
        raise UserError(f"{figures} is not empty. Give a new folder as --figures.")
    page = render(runs := read_runs(folders))
    if figures:
        save_figures(runs, figures)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(OPENING + page.encode(errors="replace"))


def is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(OPENING)) in (OPENING, b"")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m rlhf.report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's --output_dir")
    parser.add_argument(
        "--output_file", type=Path, default="report.html", help="default: %(default)s"
    )
    parser.add_argument("--figures", type=Path, help="a new folder, for a PDF of each chart")
    args = parser.parse_args(argv)
    try:
        write_report(args.runs, args.output_file, args.figures)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"open {args.output_file.resolve().as_uri()}")


if __name__ == "__main__":
    main()
