"""Where metrics, samples and rollouts go: JSON Lines, the terminal, and TensorBoard or wandb."""

import json
import math
import os
import statistics
import uuid
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.messages import notice, say
from rlhf.run.logs.comparison import by_prompt, compare, side_by_side
from rlhf.run.logs.rollout_log import SignalWatch

Row = dict[str, Any]
SHOWN_SAMPLES = 3


def rows_up_to(path: Path, step: int) -> list[Row]:
    """Cut a log back to the end of `step`, and return its rows that describe the start."""
    first, damaged, temporary = [], 0, path.with_name(f".{path.name}")
    path.touch()
    with path.open("rb") as file, temporary.open("wb") as kept:
        for line in file if step >= 0 else []:
            try:
                row = json.loads(line)
                if not line.endswith(b"\n") or row["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                damaged += line.endswith(b"\n")  # a kill may well cut the last one short
                continue
            kept.write(line)
            first += [row] if row["step"] == 0 else []
    temporary.replace(path)
    if damaged:
        notice(f"{path} had damaged lines, which are dropped: {damaged}")
    return first


def as_json(value: Any) -> Any:
    """NaN and infinity become None, and what else JSON lacks (a date, bytes) becomes text."""
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): as_json(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(x) for x in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)


def append(path: Path, rows: list[Row]) -> None:
    """The file is opened for each write, so a log that has been deleted starts again."""
    # A row may hold half of a surrogate pair, which UTF-8 cannot. This writes JSON's own escape.
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(as_json(row), ensure_ascii=False) + "\n" for row in rows)


class Log:
    """Only rank 0 has one. Rows wait in memory until `open` replaces an earlier run's files."""

    def __init__(self, show: tuple[str, ...]) -> None:
        self.show = show  # the metrics on the progress bar
        self.bar: Any = None
        self.signal_watch = SignalWatch()
        self.waiting: list[Callable[[], None]] = []
        self.folder: Path | None = None  # once it is open
        self.board: Any = None
        self.wandb: Any = None
        self.last_kls: deque[float] = deque(maxlen=5)  # one step's is noisy
        self.first_eval: Row = {}
        self.last_eval: Row = {}
        self.first_samples: list[Row] = []
        self.last_samples: list[Row] = []

    def open(self, folder: Path, step: int, report_to: str, settings: Row) -> None:
        """Rows after `step` are dropped, so that a resumed run logs each step once."""
        paths = [folder / "metrics.jsonl", folder / "samples.jsonl"]
        before, samples = (rows_up_to(path, step or -1) for path in paths)
        if before:
            self.first_eval, self.first_samples = before[0], samples
        self.folder, rollouts = folder, folder / "rollouts.jsonl"
        if step and rollouts.exists():
            rows_up_to(rollouts, step)
        else:
            rollouts.unlink(missing_ok=True)
        if report_to == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=step and step + 1)
        if report_to == "wandb":
            import wandb

            id_file = folder / "wandb-id.txt"
            if not (step and id_file.exists()):
                id_file.write_text(uuid.uuid4().hex[:12], encoding="utf-8")
            project = os.environ.get("WANDB_PROJECT", "plain-rlhf")
            run_id = id_file.read_text(encoding="utf-8")
            # By default it uploads the command line and the terminal, which may hold a secret.
            private = wandb.Settings(x_disable_meta=True, console="off")
            self.wandb = wandb.init(
                project=project,
                dir=folder,
                id=run_id,
                resume="allow",
                config=settings,
                settings=private,
            )
            self.wandb.define_metric("*", step_metric="step")
        while self.waiting:
            self.waiting.pop(0)()

    def step(self, step: int, metrics: Row) -> None:
        self.metrics(step, metrics)
        if "objective/kl" in metrics:
            self.last_kls.append(metrics["objective/kl"])
        shown = {name: f"{metrics[name]:.3g}" for name in self.show if name in metrics}
        self.bar.set_postfix(shown, refresh=False)
        self.bar.update()

    def rollouts(self, step: int, rows: list[Row]) -> None:
        if not self.folder:
            self.waiting.append(partial(self.rollouts, step, rows))
        elif rows:
            append(self.folder / "rollouts.jsonl", [{"step": step} | row for row in rows])

    def evaluation(self, step: int, metrics: Row, samples: list[Row]) -> None:
        samples = [{"step": step} | sample for sample in samples]
        self.metrics(step, metrics, samples)
        if metrics:
            say(f"step {step}: " + ", ".join(f"{name} {x:.4g}" for name, x in metrics.items()))
        if step == 0:
            self.first_eval, self.first_samples = metrics, samples
        self.last_eval, self.last_samples = metrics, samples

    def metrics(self, step: int, metrics: Row, samples: list[Row] | None = None) -> None:
        if not self.folder:
            self.waiting.append(partial(self.metrics, step, metrics, samples))
            return
        append(self.folder / "metrics.jsonl", [{"step": step} | metrics])
        if self.board:
            for name, value in metrics.items():
                self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log({"step": step} | metrics)
        if not samples:
            return
        append(self.folder / "samples.jsonl", samples)
        # wandb refuses a column whose cells differ in type or keys, so a dict becomes text.
        columns = list(dict.fromkeys(name for sample in samples for name in sample))
        values = [[sample.get(name) for name in columns] for sample in samples]
        table = [[str(x) if isinstance(x, dict) else x for x in row] for row in values]
        if self.board:
            lines: list[list[Any]] = [columns, ["---"] * len(columns), *table]
            cells = [
                [str(x).replace("|", "\\|").replace("\n", "<br>") for x in line] for line in lines
            ]
            self.board.add_text("samples", "\n".join(f"| {' | '.join(c)} |" for c in cells), step)
        if self.wandb:
            import wandb

            self.wandb.log({"step": step, "samples": wandb.Table(columns=columns, data=table)})

    def summary(self) -> None:
        """Before and after, in figures and in samples."""
        if self.last_eval:
            say(f"\n{'':<32}{'before':>10}{'after':>10}")
        for name, after in self.last_eval.items():
            before = self.first_eval.get(name)
            say(f"{name:<32}{math.nan if before is None else before:>10.3f}{after:>10.3f}")
        if self.last_eval and self.last_kls:
            name = f"objective/kl, last {len(self.last_kls)} steps"
            say(f"{name:<32}{0:>10.3f}{statistics.fmean(self.last_kls):>10.3f}")
        if not self.last_samples:
            return
        beta = self.last_samples[-1].get("beta")  # ILQL's last strength is the one to use
        after = [row for row in self.last_samples if row.get("beta") == beta]
        before = [row for row in self.first_samples if row.get("beta") == beta]
        before = before if after[0]["step"] else []
        scored = [[row for row in rows if row["reward"] is not None] for rows in (before, after)]
        if by_prompt(scored[0]).keys() & by_prompt(scored[1]).keys():
            say("\n" + compare(scored[0], scored[1], SHOWN_SAMPLES))
            return
        first = {prompt: rows[0] for prompt, rows in by_prompt(before).items()}
        for prompt, rows in list(by_prompt(after).items())[:SHOWN_SAMPLES]:
            say("\n" + side_by_side(first.get(prompt), rows[0]))

    def close(self) -> None:
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()
