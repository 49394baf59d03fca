"""Attention over a packed row, in which a token sees only its own prompt and answer.

A packed row is a series of spans. A span attends causally to itself and, if it is a further answer
to one prompt, to the prefix that it shares with the first:

    | prompt  chosen | rejected | prompt  chosen | rejected |
      ^^^^^^           seen too

A loaded model's attention layers call `Packing.attend`. A bare `Policy` pads its rows instead.
"""

import inspect
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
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

    @cached_property
    def groups(self) -> list[tuple[int, Tensor | None]]:
        """Runs of whole examples: the size of each, and its additive mask if not just causal."""
        cuts, previous = [0], 0
        for end in [*sorted({first for first, _, _ in self.spans})[1:], self.starts[-1]]:
            if end - cuts[-1] > GROUP_TOKENS and previous > cuts[-1]:
                cuts.append(previous)
            previous = end
        ends = [*cuts[1:], self.starts[-1]]
        return [(end - cut, self.mask(cut, end)) for cut, end in zip(cuts, ends, strict=True)]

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

    @cached_property
    def varlen(self) -> tuple[Tensor | None, Tensor, Tensor, int, int]:
        """The layout that flash attention takes.

        That is an index which lists each span's keys, shared ones included (None if none are
        shared), where each span's queries and keys begin, and the longest run of each.
        """
        keys: list[int] = []
        q_lengths, k_lengths = [], []
        for (first, shared, own), start in zip(self.spans, self.starts, strict=False):
            if own:
                keys += [*range(first, first + shared), *range(start, start + own)]
                q_lengths.append(own)
                k_lengths.append(shared + own)
        offsets = [list(accumulate(lengths, initial=0)) for lengths in (q_lengths, k_lengths)]
        cu_q, cu_k = to_device(offsets, self.device, torch.int32)
        index = None if q_lengths == k_lengths else to_device(keys, self.device)
        return index, cu_q, cu_k, max(q_lengths), max(k_lengths)

    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return packed_attention(q, k, v, self, scale)


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """A tensor from the host's numbers. Through pinned memory, it need not wait for a busy GPU."""
    x = torch.from_numpy(np.asarray(values)).to(dtype)
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def packed_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float) -> Tensor:
    """q [T, heads, D], and k and v [T, kv heads, D] → [T, heads, D]"""
    if suits_flash(q, v):
        return flash_attention(q, k, v, packing, scale)
    sizes, masks = zip(*packing.groups, strict=True)
    groups = zip(q.split(sizes), k.split(sizes), v.split(sizes), masks, strict=True)
    return torch.cat([masked_attention(*group, scale) for group in groups])


def suits_flash(q: Tensor, v: Tensor) -> bool:
    if not q.is_cuda or q.itemsize != 2 or torch.cuda.get_device_capability(q.device) < (8, 0):
        return False
    return q.shape[-1] == v.shape[-1] <= 256 and q.shape[-1] % 8 == 0


def flash_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # it takes seconds to import

    index, *lengths = packing.varlen
    if index is not None:
        k, v = k.index_select(0, index), v.index_select(0, index)
    # With more keys than queries the causal window is aligned at the end, which shows the prefix.
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 needs no option
        options["enable_gqa"] = True
    return varlen_attn(q, k, v, *lengths, **options)  # type: ignore[arg-type,return-value]


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)  # [heads, L, D]
    heads, length, _ = q.shape
    if mask is not None and q.is_cpu and length <= DIRECT_TOKENS:
        # On a CPU in bf16, two plain matrix products are three times as fast as torch's kernel.
        q = q.reshape(len(k), -1, q.shape[-1])  # query heads that share a key head, end to end
        mask = mask.to(q.dtype).repeat(heads // len(k), 1)
        out = torch.baddbmm(mask, q, k.mT, alpha=scale).softmax(-1) @ v
    else:
        # Repeat the key heads: with enable_gqa, CUDA's fp32 kernel keeps every attention weight.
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
