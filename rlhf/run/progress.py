"""Where a run stands: how it started, which steps are done, and how its updates went."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from rlhf.messages import UserError, notice

DIVERGED = "were not finite. Lower --learning_rate, or try --torch_dtype float32."


@dataclass
class Counts:
    """How a run's updates went. Checkpoints hold these in state.json."""

    updates: int = 0  # taken, by the first optimizer that is kept
    skipped: int = 0
    not_finite: int = 0  # of those skipped, not counting the overflows that loss scaling expects
    bad_in_a_row: int = 0

    def skip(self, loss: float, grad_norm: float, loss_scale: float) -> None:
        self.skipped += 1
        if math.isfinite(loss) and math.isfinite(grad_norm):
            return
        if math.isfinite(loss) and loss_scale > 1:
            notice("skipped an update that overflowed float16; the loss scale is now lower")
            return
        notice(f"skipped an update with loss {loss:.4g} and gradient norm {grad_norm:.4g}")
        self.not_finite += 1
        self.bad_in_a_row += 1

    @property
    def all_skipped(self) -> bool:
        return self.skipped > 0 and self.updates == 0

    def refuse_if_mostly_bad(self) -> None:
        if self.not_finite > self.updates:
            raise UserError(
                f"{self.not_finite} of {self.skipped + self.updates} updates {DIVERGED}"
            )
        if self.all_skipped:
            raise UserError(
                f"all {self.skipped} updates were skipped, so there is no model to save. If they "
                "overflowed float16, take more steps or try --torch_dtype float32."
            )


@dataclass
class Progress:
    start: Literal["fresh", "resumed", "finished"]  # the last is --resume with nothing left to do
    found_result: bool  # whether the folder held a result, which a fresh run will replace
    record: dict[str, Any] = field(default_factory=dict)  # of the run that this one continues
    checkpoint: Path | None = None  # that it resumes from
    counts: Counts = field(default_factory=Counts)
    first: int = 0  # the step that it started after
    step: int = 0  # the one under way, or else the last
    # The last step of each kind.
    finished: int = 0
    saved: int = 0
    evaluated: int = -1

    @staticmethod
    def resumed(checkpoint: Path, record: dict[str, Any]) -> "Progress":
        counts = Counts(**{name: record[name] for name in asdict(Counts())})
        steps = dict.fromkeys(["first", "step", "finished", "saved"], record["step"])
        steps["evaluated"] = record["evaluated_step"]
        return Progress("resumed", True, record, checkpoint, counts, **steps)

    def to_store(self, step: int) -> dict[str, Any]:
        """What `resumed` reads back from a checkpoint of this step."""
        return {"step": step, "evaluated_step": self.evaluated} | asdict(self.counts)
