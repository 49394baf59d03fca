"""ILQL on the sentiment task, and the same without its shared head or its λ-returns."""

import statistics
from typing import Any

from benchmarks import common
from benchmarks.headline_writing import variety
from benchmarks.sentiment import KL_COEF, SEEDS, TUNED_ILQL, Result, Task, each, mean

# Each has the strengths of steering that suit the size of its values.
VARIANTS: dict[str, dict[str, Any]] = {
    "tuned": {},
    "one-step targets": {"name": "ilql-one-step", "betas": (6, 24), "lam": 0},
    "a table for Q": {"name": "ilql-table", "betas": (0.5, 2), "shared_q_head": False},
}


def ilql(
    task: Task, name: str = "ilql", betas: tuple[float, ...] = (3, 6, 9), **changes: Any
) -> dict[str, list[Result]]:
    """For each strength, the result of each seed."""
    flags = TUNED_ILQL | {"train_file": task.offline_rows()} | changes
    folders = [task.train("train_ilql", f"{name}-{seed}", seed=seed, **flags) for seed in SEEDS]
    return {f"β {beta}": [task.measure(folder, beta) for folder in folders] for beta in betas}


def main() -> None:
    args = common.options(__doc__, "imdb").parse_args()
    task = Task(args.imdb, args.work)
    common.table(["", "reward", "standard error", "KL", "objective", "by seed", "variety"], [])
    for variant, changes in VARIANTS.items():
        for setting, results in ilql(task, **changes).items():
            for result in results:
                result["objective"] = result["reward"] - KL_COEF * result["kl"]
            reward, stderr, kl = (mean(results, name) for name in ("reward", "stderr", "kl"))
            cells = [reward, stderr / len(results) ** 0.5, kl, mean(results, "objective")]
            varied = statistics.fmean(variety(result["samples"]) for result in results)
            common.row([f"{variant}, {setting}", *cells, each(results, "objective"), varied])


if __name__ == "__main__":
    main()
