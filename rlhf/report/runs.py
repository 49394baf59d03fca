"""Reading a run's folder, which may be of any release and may still be growing."""

import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlhf.messages import UserError

Row = dict[str, Any]
# Settings that may differ between the seeds of one experiment. The seed also splits the data.
INCIDENTAL = {"output_dir", "resume", "overwrite_output_dir", "template_date", "run.data"}


def number(x: Any) -> float:
    """NaN stands for anything that cannot be drawn."""
    return x if isinstance(x, int | float) and math.isfinite(x) else math.nan


def split_tag(metric: str) -> tuple[str, str]:
    """eval/reward@beta=4 → eval/reward and @beta=4."""
    name = re.split(r"@\w+=", metric)[0]
    return name, metric[len(name) :]


class LoggedRun:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.notes: list[str] = []
        try:
            args = json.loads((folder / "args.json").read_bytes())
            nested = {group: args.pop(group, {}) for group in ("run", "versions")}
        except (ValueError, TypeError, AttributeError):
            raise UserError(f"{folder / 'args.json'} is damaged. Restore it.") from None
        self.settings = {"script": nested["run"].pop("script", None)} | args
        self.settings |= {f"{g}.{k}": x for g in nested for k, x in nested[g].items()}

        self.metrics: dict[str, dict[int, float]] = {}  # name → step → value
        self.last_step = 0
        for row in self.rows("metrics.jsonl"):
            self.last_step = row.pop("step")
            for metric, x in row.items():
                self.metrics.setdefault(metric, {})[self.last_step] = number(x)
        self.samples = self.first_and_last("samples.jsonl")
        self.rollouts = self.first_and_last("rollouts.jsonl")

    def standard_errors(self, metric: str) -> dict[int, float]:
        name, tag = split_tag(metric)
        return self.metrics.get(f"{name}_stderr{tag}", {})

    def rows(self, name: str) -> Iterator[Row]:
        if not (path := self.folder / name).exists():
            return
        with path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                    row["step"] = int(row["step"])
                except (ValueError, TypeError, KeyError):
                    if not line.endswith(b"\n"):
                        self.notes.append(f"The last line of {name} is unfinished, and left out.")
                        return
                    raise UserError(
                        f"line {line_number} of {path} is not JSON with a step. Fix or delete it."
                    ) from None
                yield row

    def first_and_last(self, name: str) -> dict[int, list[Row]]:
        """The rows of a log's first step and of its last, by step."""
        kept: dict[int, list[Row]] = {}
        for row in self.rows(name):
            if row["step"] not in kept and len(kept) == 2:
                kept.popitem()
            kept.setdefault(row["step"], []).append(row)
        return kept


def by_settings(runs: list[LoggedRun]) -> list[list[LoggedRun]]:
    """Runs that differ only in their seed go together. A repeated seed starts a new group."""
    groups: list[list[LoggedRun]] = []
    for run in runs:
        same = (group for group in groups if all(is_another_seed(run, x) for x in group))
        if group := next(same, None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def is_another_seed(a: LoggedRun, b: LoggedRun) -> bool:
    differing = {k for k in a.settings | b.settings if a.settings.get(k) != b.settings.get(k)}
    return differing - INCIDENTAL == {"seed"}


def is_run(folder: Path) -> bool:
    return (folder / "metrics.jsonl").is_file() and (folder / "args.json").is_file()


def read_runs(given: list[Path]) -> list[LoggedRun]:
    """Each is named by its folder, with as much of the path as tells the runs apart."""
    for folder in given:
        if not is_run(folder):
            near = [folder.resolve().parent, *sorted(folder.glob("*"))]
            hint = next((f", such as {path}" for path in near if is_run(path)), "")
            cause = "lacks metrics.jsonl or args.json" if folder.is_dir() else "is not a folder"
            raise UserError(f"{folder} {cause}. Give a run's --output_dir{hint}.")
    folders = list(dict.fromkeys(folder.resolve() for folder in given))
    names = [folder.name for folder in folders]
    if len(set(names)) < len(names):
        common = os.path.commonpath([folder.parent for folder in folders])
        names = [str(folder.relative_to(common)) for folder in folders]
    return list(map(LoggedRun, folders, names))
