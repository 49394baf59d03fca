"""Ranking the headlines of an A/B test. The truth is the readers' clicks, so no judge is needed."""

import itertools
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor

from rlhf.batch import Batch, Example, Sequence
from rlhf.ddp import per_token
from rlhf.flags.groups import ModelFlags
from rlhf.pretrained import load_ilql_heads, load_policy

Row = dict[str, Any]
L2 = 1e-3  # of the linear model


def groups_of(rated: list[Row]) -> list[list[int]]:
    groups = defaultdict(list)
    for i, row in enumerate(rated):
        groups[row["group"]].append(i)
    return list(groups.values())


def standard_error(values: list[float]) -> float:
    return statistics.stdev(values) / len(values) ** 0.5


def extra_clicks(gains: list[float]) -> dict[str, float]:
    return {"clicks": statistics.fmean(gains), "error": standard_error(gains)}


def ranking(scores: list[float], rated: list[Row], pairs: list[Row]) -> dict[str, float]:
    """The accuracy and loss on the pairs, and the extra clicks of each group's top headline."""
    score = {(row["prompt"], row["completion"]): x for row, x in zip(rated, scores, strict=True)}
    margins = torch.tensor(
        [score[p["prompt"], p["chosen"]] - score[p["prompt"], p["rejected"]] for p in pairs]
    ).double()
    tops = [max(group, key=scores.__getitem__) for group in groups_of(rated)]
    return {
        "accuracy": ((margins > 0) + (margins == 0) / 2).mean().item(),
        "loss": -F.logsigmoid(margins).mean().item(),
    } | extra_clicks([rated[i]["reward"] for i in tops])


def ab_test(rated: list[Row]) -> dict[str, float]:
    """Pick the winner on a random half of the readers, and count its clicks on the other half."""
    rng, gains = np.random.RandomState(0), []
    for group in groups_of(rated):
        clicks, shown = np.array([[rated[i]["clicks"], rated[i]["impressions"]] for i in group]).T
        first = rng.hypergeometric(clicks, shown - clicks, (shown + 1) // 2)
        rates = (clicks - first) / np.maximum(shown // 2, 1)
        winner = (first / ((shown + 1) // 2)).argmax()
        gains.append(rates[winner] / rates.mean() - 1 if rates.any() else 0.0)
    return extra_clicks(gains)


def linear_scores(pairs: list[Row], texts: list[str]) -> list[float]:
    """Logistic regression on words and word pairs, fitted to `pairs`."""
    index: dict[Any, int] = defaultdict(itertools.count().__next__)

    def features(text: str) -> Tensor:
        words = [word.strip(".,!?\"'") for word in text.lower().split()]
        return torch.tensor(sorted({index[x] for x in [*words, *itertools.pairwise(words)]}))

    def bag(texts: list[str]) -> tuple[Tensor, Tensor]:
        rows = list(map(features, texts))
        return torch.cat(rows), torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)

    chosen, rejected = (bag([pair[side] for pair in pairs]) for side in ("chosen", "rejected"))
    scored = bag(texts)
    model = torch.nn.EmbeddingBag(len(index), 1, mode="sum", _weight=torch.zeros(len(index), 1))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> Any:
        optimizer.zero_grad()
        loss = -F.logsigmoid(model(*chosen) - model(*rejected)).mean()
        loss = loss + L2 * model.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return model(*scored).flatten().tolist()


def classifier_scores(folder: Path, texts: list[str]) -> list[float]:
    """By plain transformers, for a model that was trained with --reward_input completion."""
    pipeline = hf.pipeline("text-classification", str(folder), function_to_apply="none")
    return [x["score"] for x in pipeline(texts, batch_size=16)]


def token_scores(folder: Path, rated: list[Row]) -> tuple[Tensor, ...]:
    """For each headline, a number for each token: its log-prob or, with ILQL's heads, its Q."""
    tokenizer, flags = (
        hf.AutoTokenizer.from_pretrained(folder),
        ModelFlags(model_name_or_path=str(folder)),
    )
    policy = load_policy(flags, tokenizer)
    heads = load_ilql_heads(policy, flags, required=False)

    def example(row: Row) -> Example:
        prompt, answer = tokenizer([row["prompt"], row["completion"]])["input_ids"]
        return Example([Sequence.join(prompt, [*answer, tokenizer.eos_token_id])])

    def compute(batch: Batch) -> list[Tensor]:
        if not heads:
            return [policy(batch).logp]
        [q] = heads.target_q
        return [q.pick(q.prepare(policy.hidden(batch)), batch.targets)]

    examples = list(map(example, rated))
    [scores] = per_token(policy, examples, 2048, compute)
    return scores.split([example.n_answer_tokens for example in examples])


def policy_scores(method: str, folder: Path, start: Path, rated: list[Row]) -> list[float]:
    """ORPO's log odds rank as the mean log-prob does. DPO's reward is a log-ratio to the start."""
    scores = token_scores(folder, rated)
    if method == "dpo":
        references = token_scores(start, rated)
        return [(new - old).sum().item() for new, old in zip(scores, references, strict=True)]
    return [x.mean().item() for x in scores]
