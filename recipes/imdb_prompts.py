"""Prompts made from IMDB's reviews, for `sft_alpaca.toml`."""

import itertools

import datasets


def negative_reviews(name: str = "stanfordnlp/imdb") -> list[dict[str, str]]:
    reviews = (
        row["text"] for row in datasets.load_dataset(name, split="test") if row["label"] == 0
    )
    instruction = "Rewrite the input into a positive review."
    return [
        {"instruction": instruction, "input": text[:1024]}
        for text in itertools.islice(reviews, 256)
    ]
