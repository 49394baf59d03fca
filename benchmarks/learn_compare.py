"""Every algorithm on the sentiment task, with 960 scored samples each: reward against KL."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.sentiment import (
    BUDGET,
    HELD_OUT,
    KL_COEF,
    LORA,
    ONLINE,
    SEEDS,
    TUNED,
    TUNED_ILQL,
    TUNED_PPO,
    Result,
    Task,
    each,
    mean,
    summary,
)
from rlhf.pretrained.files import write_json

CLEAR_GAP = 3.0  # of reward, for two samples to make a pair
CROWDED = {"ORPO β 2": (-20, -20), "ILQL β 3": (8, -7), "ILQL β 6": (5, -13)}  # labels' offsets
POINTS = common.ROOT / "docs/images/compare.json"
Points = dict[str, list[Result]]  # a setting → its result for each seed

OFFLINE = LORA | {"num_train_epochs": 1, "learning_rate": 2e-3}


def scored_samples(task: Task) -> list[dict[str, Any]]:
    """What the offline algorithms learn from: two samples of each prompt, by the starting model."""

    def compute() -> list[dict[str, Any]]:
        prompts = [prompt for prompt in task.prompts[: BUDGET // 2] for _ in range(2)]
        rows = zip(prompts, *task.sample(task.start, prompts, seed=0), strict=True)
        return [{"prompt": p, "completion": sample.text, "reward": r} for p, sample, r in rows]

    return task.once("scored", compute)


def pair_files(task: Task) -> dict[str, Any]:
    """Pairs to train on, and held-out ones: the best and worst of each prompt's eight samples."""

    def pairs(groups: list[list[dict[str, Any]]]) -> list[dict[str, str]]:
        ranked = (sorted(group, key=lambda row: row["reward"]) for group in groups)
        return [
            {
                "prompt": best["prompt"],
                "chosen": best["completion"],
                "rejected": worst["completion"],
            }
            for worst, *_, best in ranked
            if best["reward"] - worst["reward"] >= CLEAR_GAP
        ]

    rows = scored_samples(task)
    return {
        "train_file": task.file("pairs", pairs([rows[i : i + 2] for i in range(0, BUDGET, 2)])),
        "validation_file": task.file("held-out-pairs", pairs(held_out_samples(task))),
    }


def held_out_samples(task: Task) -> list[list[dict[str, Any]]]:
    def compute() -> list[list[dict[str, Any]]]:
        n = BUDGET // HELD_OUT
        prompts = [prompt for prompt in task.held_out for _ in range(n)]
        scored = zip(prompts, *task.sample(task.start, prompts, seed=1), strict=True)
        rows = [{"prompt": p, "completion": sample.text, "reward": r} for p, sample, r in scored]
        return [rows[i : i + n] for i in range(0, BUDGET, n)]

    return task.once("held-out-samples", compute)


def best_of_n(task: Task) -> Points:
    """The KL is the bound log n − (n − 1) / n (Beirami et al. 2024, arXiv 2401.01879)."""
    rewards = np.array([[row["reward"] for row in group] for group in held_out_samples(task)])
    best = {n: rewards.reshape(HELD_OUT, -1, n).max(2).mean(1) for n in (1, 2, 4, 8)}
    return {f"n {n}": [summary(x.tolist(), math.log(n) - (n - 1) / n)] for n, x in best.items()}


def on_each_seed(task: Task, script: str, name: str, **flags: Any) -> list[Result]:
    """The held-out measure, with the run's own last evaluation."""
    folders = (task.train(script, f"{name}-{seed}", seed=seed, **flags) for seed in SEEDS)
    return [common.read_log(folder)[-1] | task.measure(folder) for folder in folders]


def sft(task: Task) -> Points:
    best = sorted(scored_samples(task), key=lambda row: -row["reward"])[: BUDGET // 4]
    flags = OFFLINE | {"train_file": task.file("best-quarter", best)}
    return {"": on_each_seed(task, "train_sft", "sft", **flags)}


def orpo(task: Task) -> Points:
    flags = OFFLINE | pair_files(task) | {"nll_on_prompt": False}
    return {
        f"β {beta}": on_each_seed(task, "train_orpo", f"orpo-{beta}", beta=beta, **flags)
        for beta in (0, 2, 10)
    }


def dpo(task: Task) -> Points:
    flags = OFFLINE | {"train_file": pair_files(task)["train_file"], "beta": 0.3}
    flags["nll_weight"] = 0  # the paper's DPO
    return {"": on_each_seed(task, "examples.train_dpo", "dpo", **flags)}


def ilql(
    task: Task, name: str = "ilql", betas: tuple[float, ...] = (3, 6, 9), **changes: Any
) -> Points:
    flags = TUNED_ILQL | {"train_file": task.file("rewarded", scored_samples(task))}
    folders = [task.train("train_ilql", f"{name}-{s}", seed=s, **flags | changes) for s in SEEDS]
    return {f"β {beta}": [task.measure(folder, beta) for folder in folders] for beta in betas}


def grpo(task: Task) -> Points:
    flags = ONLINE | TUNED | {"ppo_epochs": 1, "max_step_kl": 0}
    flags |= {"batch_size": 8, "group_size": 4, "beta": 0.07}  # PPO's κ over a group's spread
    return {"": on_each_seed(task, "examples.train_grpo", "grpo", **flags)}


def ppo(task: Task) -> Points:
    return {"": on_each_seed(task, "train_ppo", "ppo", **ONLINE | TUNED_PPO)}


METHODS: dict[str, Callable[[Task], Points]] = {
    "best-of-n": best_of_n,
    "SFT": sft,
    "ORPO": orpo,
    "DPO": dpo,
    "ILQL": ilql,
    "GRPO": grpo,
    "PPO": ppo,
}


def record(points: dict[str, Points]) -> dict[str, dict[str, Result]]:
    """Put these means among the picture's points, so that one method can be run again alone."""
    recorded = json.loads(POINTS.read_text(encoding="utf-8"))
    for method, settings in points.items():
        recorded[method] = {
            setting: {
                "reward": round(mean(results, "reward"), 2),
                "stderr": round(mean(results, "stderr") / len(results) ** 0.5, 2),
                "kl": round(mean(results, "kl"), 2),
            }
            for setting, results in settings.items()
        }
    write_json(POINTS, recorded)
    return recorded


def draw(means: dict[str, dict[str, Result]]) -> None:
    figure, axis = common.figure(1)
    figure.set_size_inches(7, 3.8)
    for i, (method, settings) in enumerate(means.items()):
        colour = f"C{i}"
        kls, rewards, errors = (
            [x[k] for x in settings.values()] for k in ("kl", "reward", "stderr")
        )
        axis.errorbar(kls, rewards, errors, fmt="o-", color=colour, linewidth=1)
        for setting, kl, reward in zip(settings, kls, rewards, strict=True):
            label = "the start" if setting == "n 1" else f"{method} {setting}".replace("n n ", "")
            offset = CROWDED.get(label, (7, -3))
            axis.annotate(label, (kl, reward), offset, textcoords="offset points", color=colour)
    axis.set(xlabel="KL from the starting model (nats an answer)", ylabel="held-out reward")
    axis.set_title("distilgpt2, with 960 scored samples each. Up and left is better.", fontsize=10)
    axis.set_xlim(-0.5, 1.12 * axis.get_xlim()[1])
    figure.savefig(common.ROOT / "docs/images/compare.png")


def main() -> None:
    parser = common.options(__doc__, "imdb")
    parser.add_argument(
        "--only", nargs="+", choices=METHODS, help="run these, and keep the others' points"
    )
    args = parser.parse_args()
    task = Task(args.imdb, args.work)
    points = {method: METHODS[method](task) for method in args.only or METHODS}
    common.table(["", "reward", "standard error", "KL", "objective", "reward by seed"], [])
    for method, settings in points.items():
        for setting, results in settings.items():
            reward, stderr, kl = (mean(results, name) for name in ("reward", "stderr", "kl"))
            cells = [reward, stderr / len(results) ** 0.5, kl, reward - KL_COEF * kl]
            common.row([f"{method} {setting}", *cells, each(results, "reward")])
    if "ORPO" in points:
        names = ("rewards/accuracies", "log_odds_chosen", "logps/chosen", "logps/rejected")
        rows = [[k, *(each(x, f"eval/{n}", 3) for n in names)] for k, x in points["ORPO"].items()]
        common.table(["ORPO on held-out pairs", *names], rows)
    draw(record(points))


if __name__ == "__main__":
    main()
