"""ILQL on language: learn offline from reviews labelled by sentiment, then steer towards praise.

An episode is one short verdict, such as "The acting is" + " a little rough", and its reward is the
label of the review that it comes from. A classifier that plays no part in training judges samples.
"""

import random
import re
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common

BETAS, SEEDS, HELD_OUT = (0, 2, 4, 8), (1, 2, 3), 192  # the settings were chosen on seed 0
VERDICT = re.compile(r"\b((?:th(?:e|is) \w+|it|this) (?:is|was))((?: [\w'-]+){1,5})[.,!]", re.I)
FLAGS: dict[str, Any] = {
    "model_name_or_path": common.DISTILGPT2,
    "validation_split_percentage": 0,
    "max_steps": 130,
    "batch_size": 48,
    "learning_rate": 1.5e-4,
    "lr_scheduler_type": "linear",
    "two_qs": False,
    "alpha": 0.5,
    "tau": 0.7,
    "decode_beta": list(BETAS),
    "max_new_tokens": 8,
    "sampling_batch_size": 96,
    **common.JUDGED,
}


def verdicts(reviews: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"prompt": opening.capitalize(), "completion": rest, "reward": review["label"]}
        for review in reviews
        for opening, rest in VERDICT.findall(review["text"])
    ]


def run(rows: list[dict[str, Any]], work: Path, seed: int) -> list[list[float]]:
    """For each β, the shares of samples that are positive and that are distinct."""
    rows = random.Random(seed).sample(rows, len(rows))
    files = {
        "train_file": common.write_rows(work / "train.jsonl", rows[HELD_OUT:]),
        "eval_prompts_file": common.write_rows(work / "openings.jsonl", rows[:HELD_OUT]),
    }
    common.train("train_ilql", work / f"seed-{seed}", seed=seed, **FLAGS, **files)
    log = common.read_log(work / f"seed-{seed}", "samples")
    groups = [[s for s in log if s["step"] and s["beta"] == beta] for beta in BETAS]
    return [
        [sum(s["reward"] > 0 for s in samples) / HELD_OUT for samples in groups],
        [len({s["completion"] for s in samples}) / HELD_OUT for samples in groups],
    ]


def main() -> None:
    args = common.options(__doc__, "reviews").parse_args()
    rows = verdicts(common.read_rows(args.reviews))
    if len(rows) < 4 * HELD_OUT:
        raise SystemExit(f"{args.reviews} has only {len(rows)} short verdicts. Give more reviews.")
    results = np.array([run(rows, args.work / "learn_reviews", seed) for seed in SEEDS])
    figure, axis = common.figure(1)
    table = []
    for label, shares in zip(("positive", "distinct"), results.swapaxes(0, 1), strict=True):
        axis.plot(BETAS, shares.mean(0), "o-", label=label)
        axis.fill_between(BETAS, shares.min(0), shares.max(0), alpha=0.15, linewidth=0)
        table.append([label, *(f"{x.mean():.2f} ({x.min():.2f}–{x.max():.2f})" for x in shares.T)])
    axis.set(xticks=BETAS, xlabel="--decode_beta", ylabel="share of the samples", ylim=(0, 1))
    axis.legend()
    figure.savefig(common.ROOT / "docs/images/ilql_reviews.png")
    common.table([f"{len(rows)} verdicts", *(f"β {beta}" for beta in BETAS)], table)


if __name__ == "__main__":
    main()
