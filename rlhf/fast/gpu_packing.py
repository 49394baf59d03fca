"""Packed attention for a GPU, where a loop over groups would spend its time on launches.

Both ways here take one call for the whole row: flash attention where torch has it, and otherwise
torch's general attention over runs of spans that are padded to one width.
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


def packing_for(spans: list[tuple[int, int]], device: torch.device) -> Packing:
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

    def attend(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0
    ) -> Tensor:
        head_dim = q.shape[-1]
        if q.is_cuda and head_dim == v.shape[-1] and has_flash(q.device, q.dtype, head_dim):
            return self.flash(q, k, v, scale, window)
        if self.exceeds(window):
            return self.sliding(q, k, v, scale, window)
        return self.padded(q, k, v, scale)

    def flash(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # it takes seconds to import

        index, *lengths = self.varlen
        if index is not None:
            k, v = k.index_select(0, index), v.index_select(0, index)
        # With more keys than queries, the causal window is aligned at the end, so the prefix shows.
        options: dict[str, Any] = {"scale": scale, "window_size": (window - 1, 0)}
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 needs no option
            options["enable_gqa"] = True
        return varlen_attn(q, k, v, *lengths, **options)  # type: ignore[arg-type,return-value]

    @cached_property
    def varlen(self) -> tuple[Tensor | None, Tensor, Tensor, int, int]:
        """The layout that flash attention takes.

        That is an index which lists each span's keys, shared ones included (None if none are
        shared), where each span's queries and keys begin, and the longest run of each.
        """
        keys = [places for places, (_, own) in zip(self.places, self.spans, strict=True) if own]
        q_lengths, k_lengths = [own for _, own in self.spans if own], [len(x) for x in keys]
        offsets = [list(accumulate(lengths, initial=0)) for lengths in (q_lengths, k_lengths)]
        cu_q, cu_k = to_device(offsets, self.device, torch.int32)
        index = None if q_lengths == k_lengths else to_device(np.concatenate(keys), self.device)
        return index, cu_q, cu_k, max(q_lengths), max(k_lengths)

    def padded(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        queries, keys, places = self.rows
        q, k, v = (
            x.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
            for x, tokens in ((q, queries), (k, keys), (v, keys))
        )
        # Repeat the key heads: with enable_gqa, CUDA's fp32 kernel keeps every attention weight.
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [runs, heads, width, D]
        is_causal = len(queries) == len(self.spans) and not any(shared for shared, _ in self.spans)
        mask = None if is_causal else self.row_mask(q.dtype)
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale)
        return out.transpose(1, 2).flatten(0, 1).index_select(0, places)

    @cached_property
    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each run's queries and keys, [runs, a width]; and each token's place among the queries.

        Runs are as wide as the longest span, so padding at most doubles the queries.
        """
        runs = self.runs(max(own for _, own in self.spans))
        queries = stacked([np.arange(*run) for run in runs])
        keys = stacked([self.keys(*run) for run in runs])
        _, places = np.unique(queries, return_index=True)
        return tuple(to_device(x, self.device) for x in (queries, keys, places))  # type: ignore[return-value]

    def row_mask(self, dtype: torch.dtype) -> Tensor:
        """[runs, 1, queries, keys], added to the scores. It is made once, on the device."""
        if dtype not in self.masks:
            queries, keys, _ = self.rows
            query, key = queries[:, :, None], keys[:, None, :]
            is_padding = F.pad(key.diff() == 0, (1, 0))
            seen_until = to_device(self.seen_until, self.device)[key]
            visible = (key <= query) & (query < seen_until) & ~is_padding
            self.masks[dtype] = torch.where(visible, 0, -torch.inf).to(dtype)[:, None]
        return self.masks[dtype]


def stacked(rows: list[np.ndarray]) -> np.ndarray:
    """Each row is padded with its last entry, to a width that suits CUDA's kernel."""
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width + -width % 16 - len(row)), "edge") for row in rows])
