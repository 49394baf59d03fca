"""Compare two models, or two files of scored samples, prompt by prompt.

A model is sampled by sample.py, which gets all further flags, such as --prompts_file and
--reward_fn. A file is one that sample.py wrote, or a run's samples.jsonl, whose last evaluation
counts.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from rlhf.data import sources
from rlhf.flags.groups import ModelFlags
from rlhf.messages import UserError
from rlhf.pretrained.source import Source
from rlhf.run.logs.comparison import Row, by_prompt, compare


def read_scored(path: Path) -> list[Row]:
    rows = []
    for place, row in sources.from_files(str(path), lambda _: True).read():
        try:
            texts = {"prompt": str(row["prompt"]), "completion": str(row.get("completion") or "")}
            reward = float(row["reward"])
        except (KeyError, TypeError, ValueError):
            reward = math.nan
        if not math.isfinite(reward):
            raise UserError(f"{place} lacks a prompt or a reward. Sample with a --reward_fn.")
        evaluation = row.get("step"), row.get("beta")
        rows.append((evaluation, texts | {"reward": reward, "variant": row.get("variant")}))
    return [row for evaluation, row in rows if evaluation == rows[-1][0]]


def scored_samples(side: str, flags: list[str]) -> list[Row]:
    if Path(side).expanduser().is_file():
        return read_scored(Path(side).expanduser())
    if not flags:
        raise UserError(f"{side} is no file. For a model, give --prompts_file and a reward.")
    # A process of its own gives all its memory back before the other model loads.
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "samples.jsonl")
        own = ["--model_name_or_path", side, "--output_file", str(output)]
        command = [sys.executable, "-m", "sample", *flags, *own]
        if status := subprocess.call(command, stdout=subprocess.DEVNULL):
            sys.exit(status)  # it has said why
        return read_scored(output)


def with_one_temperature(flags: list[str], after: str) -> list[str]:
    """Each model would take its own run's, and the difference might then come from that alone."""
    if not flags or any(word.partition("=")[0] == "--temperature" for word in flags):
        return flags
    folder = Path(after).expanduser()
    stored = Source.find(ModelFlags(), str(folder)).sampling() if folder.is_dir() else {}
    return [*flags, "--temperature", str(stored.get("temperature", 1.0))]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m rlhf.compare", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("before", help="a model or a file")
    parser.add_argument("after", help="a model or a file")
    parser.add_argument("--show", type=int, default=4, help="of the prompts that changed most")
    args, flags = parser.parse_known_args(argv)
    try:
        if flags and Path(args.before).is_file() and Path(args.after).is_file():
            raise UserError(f"both files are scored already, so drop {' '.join(flags)}.")
        flags = with_one_temperature(flags, args.after)
        before, after = (scored_samples(side, flags) for side in (args.before, args.after))
        if by_prompt(before).keys().isdisjoint(by_prompt(after)):
            raise UserError("the two share no prompt. Sample both in one way, from one file.")
    except UserError as error:
        sys.exit(f"error: {error}")
    print(compare(before, after, args.show))


if __name__ == "__main__":
    main()
