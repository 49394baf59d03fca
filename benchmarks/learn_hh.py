"""ILQL on HH pairs: what its heads cost, and how well its values rank held-out pairs."""

import random
import statistics
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks.learn_compare import ILQL_STARTER

TRAIN, HELD_OUT, LONGEST = 600, 300, 600  # pairs; and characters in a side, so that a CPU suffices
SHARED = {"shared_q_head": True, "head_width": 64, "two_qs": False, "cql_scale": 0}
HEADS: dict[str, Any] = {"table": {}, "shared": SHARED, "starter": {"config": ILQL_STARTER}}


def costs(flags: dict[str, Any], work: Path) -> None:
    flags = flags | {"max_steps": 4, "batch_size": 4, "max_eval_samples": 1}
    common.table(["", "MB of heads", "seconds a step", "peak GB"], [])
    for name, more in HEADS.items():
        peak = common.train("train_ilql", work / "cost", **flags | more)
        seconds = statistics.fmean(row["step_time"] for row in common.read_steps(work / "cost")[1:])
        common.row([name, (work / "cost/heads.safetensors").stat().st_size / 1e6, seconds, peak])


def main() -> None:
    args = common.options(__doc__, "hh").parse_args()
    work, sides = args.work / "hh", ("chosen", "rejected")
    rows = [row for row in common.read_rows(args.hh) if all(len(row[s]) <= LONGEST for s in sides)]
    random.Random(0).shuffle(rows)
    held_out, train = rows[:HELD_OUT], rows[HELD_OUT : HELD_OUT + TRAIN]
    flags: dict[str, Any] = {"model_name_or_path": common.DISTILGPT2}
    flags["train_file"] = common.write_rows(work / "train.jsonl", train)
    flags["validation_file"] = common.write_rows(work / "held-out.jsonl", held_out)
    costs(flags | {"num_eval_prompts": 0}, work)

    common.table([f"{len(train)} pairs", f"ranked rightly, of {len(held_out)}"], [])
    longer = statistics.fmean(len(row["chosen"]) > len(row["rejected"]) for row in held_out)
    common.row(["the longer answer wins", f"{longer:.3f}"])
    runs: dict[str, dict[str, Any]] = {
        "train_ilql": {"config": ILQL_STARTER, "num_eval_prompts": 4, "max_new_tokens": 40},
        "train_reward": {"batch_size": 16, "learning_rate": 5e-5},
    }
    for script, more in runs.items():
        common.train(script, work / script, **flags, **more)
        common.row([script, f"{common.read_log(work / script)[-1]['eval/accuracy']:.3f}"])


if __name__ == "__main__":
    main()
