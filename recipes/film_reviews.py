"""The README's chain: rows from Pang and Lee's (2005) Rotten Tomatoes sentences, and a judge."""

import functools
import random
from typing import Any

import datasets
import transformers

SOURCE = "cornell-movie-review-data/rotten_tomatoes"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Many, since a prompt is either trained on or held out.
WHOSE = ["My", "Our", "His", "Her", "Their", "One", "The final", "A short", "A quick", "An honest"]
WHAT = "verdict review take opinion view summary impression judgement".split()
PROMPTS = [f"{whose} {what}:" for whose in WHOSE for what in WHAT]


def by_label(name: str = SOURCE) -> tuple[list[str], list[str]]:
    """The short positive sentences and the short negative ones, shuffled."""
    rows = datasets.load_dataset(name, split="train").shuffle(seed=0)
    short = [row for row in rows if len(row["text"].split()) <= 16]
    positive, negative = ([f" {row['text']}" for row in short if row["label"] == x] for x in (1, 0))
    return positive, negative


def sentences(name: str = SOURCE) -> list[dict[str, str]]:
    """For SFT: both sentiments, so that the model learns the form and not the opinion."""
    (positive, negative), rng = by_label(name), random.Random(0)
    return [{"prompt": rng.choice(PROMPTS), "completion": text} for text in positive + negative]


def pairs(name: str = SOURCE) -> list[dict[str, str]]:
    """For the reward model: a positive sentence is preferred to a negative one."""
    rng = random.Random(0)
    return [
        {"prompt": rng.choice(PROMPTS), "chosen": positive, "rejected": negative}
        for positive, negative in zip(*by_label(name), strict=False)
    ]


@functools.cache
def classifier(name: str) -> Any:
    return transformers.pipeline("text-classification", name, top_k=None, batch_size=16)


def judge(prompts: list[str], completions: list[str]) -> list[float]:
    """The probability that each review is positive, by a classifier that nothing trains on."""
    verdicts = classifier(JUDGE)(completions, truncation=True)
    return [next(x["score"] for x in labels if x["label"] == "POSITIVE") for labels in verdicts]
