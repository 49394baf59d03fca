"""Feeding golden cases to the functions that the scripts call."""

import json
from pathlib import Path

import torch

from rlhf.batch import Example, Sequence, collate
from rlhf.logprobs import Tiling, fused_logprobs


def load(name):
    return json.loads((Path(__file__).parent / f"{name}.json").read_text(encoding="utf-8"))


def check(got, want):
    got, want = (torch.as_tensor(x, dtype=torch.float64).detach() for x in (got, want))
    assert got.shape == want.shape
    assert ((got - want).abs() <= 1e-9 * want.abs().clamp(min=1)).all(), (got, want)


def check_metrics(stats, expected, names, unchecked=()):
    """`names` are those that the loss must return, so that a missing one fails."""
    assert stats.keys() == set(names.split())
    for name in stats.keys() - set(unchecked):
        check(stats[name], expected[name])


def check_grads(leaves, expected):
    for leaf, want in zip(leaves, expected, strict=True):
        check(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, want)


def leaves(cases, key):
    return [torch.tensor(case[key], requires_grad=True) for case in cases]


def sequence(case):
    flags = case.get("is_output") or [p >= case["prompt_len"] for p in range(len(case["tokens"]))]
    return Sequence(case["tokens"], [bool(flag) for flag in flags])


def batch_of(examples, **options):
    return collate(examples, torch.device("cpu"), packed=False, **options)


def single(cases):
    return [Example([sequence(c)], [c["reward"]] if "reward" in c else []) for c in cases]


def at_rows(per_sequence, batch):
    """What a model with these per-position outputs gives at the batch's scored rows."""
    padded = torch.nn.utils.rnn.pad_sequence([x[:-1] for x in per_sequence], batch_first=True)
    return padded.flatten(0, 1)[batch.rows]


def scores(logits, batch):
    """Through the fused operation, with the logits as hidden states and an identity head."""
    hidden = at_rows(logits, batch)
    head, tiling = torch.eye(hidden.shape[1]), Tiling(rows=3, columns=3)
    return fused_logprobs(hidden, head, None, batch.targets, entropy=True, tiling=tiling)
