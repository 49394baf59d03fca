"""Attention over a packed row, in which a token sees only its own prompt and answer.

A packed row is a series of spans. A span attends causally to itself and, if it is a further answer
to one prompt, to the prefix that it shares with the first:

    | prompt  chosen | rejected | prompt  chosen | rejected |
      ^^^^^^ `rejected` attends to this too

A loaded model's attention layers call `Packing.attend`. A bare `Policy` pads its rows instead.
On a GPU, `fast/gpu_packing.py` computes the same with fewer launches.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_TOKENS = 96  # short examples attend together under one mask, to save calls
DIRECT_TOKENS = 768  # beyond this, keeping every attention weight costs too much memory


@dataclass
class Packing:
    spans: list[tuple[int, int, int]]  # (where its prompt starts, shared tokens, own tokens)
    device: torch.device

    @cached_property
    def starts(self) -> list[int]:
        return list(accumulate((own for _, _, own in self.spans), initial=0))

    def runs(self, limit: int) -> list[tuple[int, int]]:
        """(begin, end) of runs of whole examples, of at most `limit` tokens if examples allow."""
        cuts, previous = [0], 0
        for end in [*sorted({first for first, _, _ in self.spans})[1:], self.starts[-1]]:
            if end - cuts[-1] > limit and previous > cuts[-1]:
                cuts.append(previous)
            previous = end
        return list(pairwise([*cuts, self.starts[-1]]))

    @cached_property
    def groups(self) -> list[tuple[int, Tensor | None]]:
        """The size of each run, and its additive mask if not just causal."""
        return [(end - begin, self.mask(begin, end)) for begin, end in self.runs(GROUP_TOKENS)]

    def mask(self, begin: int, end: int) -> Tensor | None:
        spans = [
            (first - begin, shared, start - begin, own)
            for (first, shared, own), start in zip(self.spans, self.starts, strict=False)
            if begin <= start < end
        ]
        if len(spans) == 1 and end - begin > DIRECT_TOKENS:
            return None
        mask = torch.full((end - begin, end - begin), -torch.inf)
        for first, shared, start, own in spans:
            mask[start : start + own, first : first + shared] = 0
            mask[start : start + own, start : start + own].triu_(1)
        return mask.to(self.device)

    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """q [T, heads, D], and k and v [T, kv heads, D] → [T, heads, D]"""
        sizes, masks = zip(*self.groups, strict=True)
        groups = zip(q.split(sizes), k.split(sizes), v.split(sizes), masks, strict=True)
        return torch.cat([masked_attention(*group, scale) for group in groups])


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """A tensor from the host's numbers. Through pinned memory, it need not wait for a busy GPU."""
    x = torch.as_tensor(values if torch.is_tensor(values) else np.asarray(values), dtype=dtype)
    if device.type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)
    return x if x.device == device else x.to(device)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)  # [heads, L, D]
    heads, length, _ = q.shape
    if mask is not None and q.is_cpu and length <= DIRECT_TOKENS:
        # On a CPU in bf16, two plain matrix products are three times as fast as torch's kernel.
        q = q.reshape(len(k), -1, q.shape[-1])  # query heads that share a key head, end to end
        mask = mask.to(q.dtype).repeat(heads // len(k), 1)
        out = torch.baddbmm(mask, q, k.mT, alpha=scale).softmax(-1) @ v
    else:
        k, v = (x.repeat_interleave(heads // len(x), dim=0) for x in (k, v))
        mask = None if mask is None else mask.to(q.dtype)
        out = F.scaled_dot_product_attention(
            q[None], k[None], v[None], mask, is_causal=mask is None, scale=scale
        )
    return out.reshape(heads, length, -1).transpose(0, 1)


def packed_inputs(ids: Tensor, positions: Tensor, packing: Any) -> dict[str, Any]:
    """The arguments with which a model's attention layers call `packing.attend`."""
    # Given any mask of four dimensions, transformers does not build its own dense one.
    placeholder = ids.new_ones((1, 1, 1, 1), dtype=torch.bool)
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": placeholder}
    return inputs | {"packing": packing, "use_cache": False}
