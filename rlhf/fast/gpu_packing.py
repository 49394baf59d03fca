"""Packed attention for a GPU, where a loop over groups would spend its time on launches.

Both ways here take one call for the whole row: flash attention where torch has it, and otherwise
torch's general attention over runs of examples that are padded to one width.
"""

import functools
import inspect
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.attention import Packing, to_device


def packing_for(spans: list[tuple[int, int, int]], device: torch.device) -> Packing:
    return Packing(spans, device) if device.type == "cpu" else DevicePacking(spans, device)


@functools.cache
def has_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """It depends on the GPU, the type and the build of torch, so ask torch."""
    x = torch.empty(1, 1, 2, head_dim, device=device, dtype=dtype, requires_grad=True)
    call = torch.backends.cuda.SDPAParams(x, x, x, None, 0.0, True, False)
    return head_dim % 8 == 0 and torch.backends.cuda.can_use_flash_attention(call)


@dataclass
class DevicePacking(Packing):
    masks: dict[torch.dtype, Tensor] = field(default_factory=dict)

    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        head_dim = q.shape[-1]
        if q.is_cuda and head_dim == v.shape[-1] and has_flash(q.device, q.dtype, head_dim):
            return self.flash(q, k, v, scale)
        return self.padded(q, k, v, scale)

    def flash(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # it takes seconds to import

        index, *lengths = self.varlen
        if index is not None:
            k, v = k.index_select(0, index), v.index_select(0, index)
        # With more keys than queries, the causal window is aligned at the end, so the prefix shows.
        options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 needs no option
            options["enable_gqa"] = True
        return varlen_attn(q, k, v, *lengths, **options)  # type: ignore[arg-type,return-value]

    @cached_property
    def varlen(self) -> tuple[Tensor | None, Tensor, Tensor, int, int]:
        """The layout that flash attention takes.

        That is an index which lists each span's keys, shared ones included (None if none are
        shared), where each span's queries and keys begin, and the longest run of each.
        """
        keys, q_lengths, k_lengths = [], [], []
        for (first, shared, own), start in zip(self.spans, self.starts, strict=False):
            if own:
                keys += [np.arange(first, first + shared), np.arange(start, start + own)]
                q_lengths.append(own)
                k_lengths.append(shared + own)
        offsets = [list(accumulate(lengths, initial=0)) for lengths in (q_lengths, k_lengths)]
        cu_q, cu_k = to_device(offsets, self.device, torch.int32)
        index = None if q_lengths == k_lengths else to_device(np.concatenate(keys), self.device)
        return index, cu_q, cu_k, max(q_lengths), max(k_lengths)

    def padded(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        tokens, places = self.rows
        q, k, v = (
            x.index_select(0, tokens.flatten()).unflatten(0, tokens.shape) for x in (q, k, v)
        )
        # Repeat the key heads: with enable_gqa, CUDA's fp32 kernel keeps every attention weight.
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [runs, heads, width, D]
        mask = None if len(tokens) == len(self.spans) else self.row_mask(q.dtype)
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
        return out.transpose(1, 2).flatten(0, 1).index_select(0, places)

    @cached_property
    def rows(self) -> tuple[Tensor, Tensor]:
        """The token at each place of the padded rows, [runs, width]; and each token's place, [T].

        Runs are as wide as the longest example, so padding at most doubles the tokens.
        """
        longest = max(end - begin for begin, end in self.runs(limit=0))
        begins, ends = np.array(self.runs(longest)).T[:, :, None]
        tokens = begins + np.arange(longest + -longest % 16)  # CUDA's kernel wants aligned masks
        places = np.flatnonzero(tokens < ends)
        return to_device(tokens.clip(max=ends - 1), self.device), to_device(places, self.device)

    def row_mask(self, dtype: torch.dtype) -> Tensor:
        """[runs, 1, width, width], added to the scores. It is made once, on the device."""
        if dtype not in self.masks:
            tokens, _ = self.rows
            spans = np.column_stack([self.spans, self.starts[:-1]])
            of_each_token = to_device(spans.repeat(spans[:, 2], axis=0), self.device)
            first, shared, _, start = of_each_token[tokens, :, None].unbind(2)
            query = tokens[:, :, None]
            key = query[:, :1] + torch.arange(tokens.shape[1], device=self.device)
            visible = (start <= key) & (key <= query) | (first <= key) & (key < first + shared)
            self.masks[dtype] = torch.where(visible, 0, -torch.inf).to(dtype)[:, None]
        return self.masks[dtype]
