"""ILQL on language: learn offline from reviews labelled by sentiment, then steer towards praise.

A classifier that plays no part in training judges the samples, which continue held-out openings.
"""

import random
from typing import Any

from benchmarks import common

BETAS, MOST_WORDS, PROMPT_WORDS, HELD_OUT = (0, 2, 4, 8, 16), 14, 2, 192


def main() -> None:
    args = common.options(__doc__, "reviews").parse_args()
    work, rows = args.work / "learn_reviews", []
    for row in common.read_rows(args.reviews):  # short ones, so that the reward is few steps away
        if PROMPT_WORDS + 2 < len(words := row["text"].split()) <= MOST_WORDS:
            opening, rest = " ".join(words[:PROMPT_WORDS]), " ".join(words[PROMPT_WORDS:])
            rows.append({"prompt": opening, "completion": f" {rest}", "reward": row["label"]})
    random.Random(0).shuffle(rows)
    flags: dict[str, Any] = {"model_name": common.DISTILGPT2, "validation_split_percentage": 0}
    flags |= {"train_file": common.write_rows(work / "train.jsonl", rows[HELD_OUT:])}
    flags |= {"eval_prompts_file": common.write_rows(work / "openings.jsonl", rows[:HELD_OUT])}
    flags |= {
        "max_steps": 140,
        "batch_size": 32,
        "learning_rate": 1.5e-4,
        "lr_scheduler_type": "linear",
    }
    flags |= {
        "two_qs": False,
        "alpha": 0.5,
        "tau": 0.7,
        "decode_beta": list(BETAS),
        "max_new_tokens": 16,
    }
    flags |= {
        "reward_model_name_or_path": common.JUDGE,
        "reward_label": "POSITIVE",
        "reward_input": "text",
    }
    common.train("train_ilql", work / "run", sampling_batch_size=96, **flags)

    samples = [sample for sample in common.read_log(work / "run", "samples") if sample["step"]]
    shares = [
        sum(s["reward"] > 0 for s in samples if s["beta"] == beta) / HELD_OUT for beta in BETAS
    ]
    errors = [2 * (share * (1 - share) / HELD_OUT) ** 0.5 for share in shares]
    figure, axis = common.figure(1)
    axis.errorbar(BETAS, shares, errors, fmt="o-", capsize=3)
    axis.set(
        xticks=BETAS,
        xlabel="--decode_beta",
        ylabel="share of positive samples (± 2 s.e.)",
        ylim=(0, 1),
    )
    figure.savefig(common.ROOT / "docs/images/ilql_reviews.png")
    common.table([f"β {beta}" for beta in BETAS], [shares])


if __name__ == "__main__":
    main()
