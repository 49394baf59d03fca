"""Measuring the headlines that a policy writes. The samples come from sample.py."""

import itertools
import math
import statistics
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import sample
from benchmarks.headline_ranking import Row, classifier_scores
from rlhf.run import Sample

TEMPERATURE, NEW_TOKENS = 0.8, 64
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def variety(texts: list[str]) -> float:
    """The fraction of all word pairs that are distinct."""
    pairs = [pair for text in texts for pair in itertools.pairwise(text.lower().split())]
    return len(set(pairs)) / len(pairs)


@torch.no_grad()
def on_topic(stories: list[str], headlines: list[str]) -> float:
    """How often a headline is nearer to its own story than to another. Chance is 0.5."""
    tokenizer = hf.AutoTokenizer.from_pretrained(EMBEDDER)
    net = hf.AutoModel.from_pretrained(EMBEDDER)

    def embed(texts: list[str]) -> Tensor:
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        states = net(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))

    similarity, n = embed(headlines) @ embed(stories).T, len(stories)
    return (similarity.diagonal()[:, None] > similarity).sum().item() / (n * (n - 1))


@torch.no_grad()
def kl_from(start: Path, samples: list[Sample]) -> float:
    """The starting model's log-probs come from plain transformers."""
    net, log_ratios = hf.AutoModelForCausalLM.from_pretrained(start), []
    for x in samples:
        ids, n = torch.tensor([x.prompt.ids + x.completion.ids]), len(x.completion.ids)
        logits = net(ids[:, :-1], logits_to_keep=n).logits[0] / TEMPERATURE
        start_logp = logits.log_softmax(1).gather(1, ids[0, -n:, None]).sum().item()
        log_ratios.append(sum(x.completion.logp) - start_logp)
    return statistics.fmean(log_ratios)


def writing(
    policy: Path, start: Path, reward: Path, judge: Path, stories: Path, **flags: Any
) -> dict[str, Any]:
    """Write a headline for each story, and measure them. `flags` are those of sample.py."""
    flags |= {"model_name_or_path": str(policy), "prompts_file": str(stories)}
    with redirect_stdout(StringIO()):
        samples = sample.main(
            sample.Args(temperature=TEMPERATURE, max_new_tokens=NEW_TOKENS, **flags)
        )
    texts, n = [x.completion.text for x in samples], flags.get("best_of", 1)
    ledes = [x.prompt.text.removeprefix("Story: ").removesuffix("\nHeadline:") for x in samples]
    return {
        "texts": texts,
        "verdicts": classifier_scores(judge, texts),
        "rewards": classifier_scores(reward, texts),
        # The second form is an upper bound for the best of n, and 0 for the start itself.
        "kl": kl_from(start, samples) if policy != start else math.log(n) - (n - 1) / n,
        "ended": statistics.fmean(x.completion.ended for x in samples),
        "variety": variety(texts),
        "on topic": on_topic(ledes, texts),
    }


def gains(after: Row, before: Row, key: str) -> list[float]:
    """For each story, the change in a score, in standard deviations of the scores before."""
    std = statistics.stdev(before[key])
    return [(new - old) / std for new, old in zip(after[key], before[key], strict=True)]
