"""Attention over a packed row, in which a token sees only its own sequence.

A packed row is a series of spans. Each holds what a sequence does not share with the one before it,
so a chat template's opening, a prompt, or the common start of two answers is computed once:

    | opening  prompt-1  chosen | rejected | prompt-2  chosen | rejected |
      ^^^^^^^ all four sequences attend to this, and the first two to prompt-1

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

GROUP_TOKENS = 96  # short spans attend together under one mask, to save calls
DIRECT_TOKENS = 768  # beyond this, keeping every attention weight costs too much memory


@dataclass
class Packing:
    spans: list[tuple[int, int]]  # each sequence's shared tokens, and its own
    device: torch.device

    @cached_property
    def ends(self) -> list[int]:
        return list(accumulate(own for _, own in self.spans))

    @cached_property
    def places(self) -> list[np.ndarray]:
        """Where in the row each sequence's tokens lie."""
        places = [np.arange(0)]
        for (shared, own), end in zip(self.spans, self.ends, strict=True):
            places.append(np.r_[places[-1][:shared], end - own : end])
        return places[1:]

    @cached_property
    def seen_until(self) -> np.ndarray:
        """[T]: a token is seen from its own place to the end of the last sequence that has it."""
        seen_until = np.zeros(self.ends[-1], int)
        for places, end in zip(self.places, self.ends, strict=True):
            seen_until[places] = end
        return seen_until

    def runs(self, limit: int) -> list[tuple[int, int]]:
        """(begin, end) of runs of whole spans, of at most `limit` tokens if the spans allow."""
        cuts = [0]
        for start, end in pairwise(sorted({0, *self.ends})):
            if end - cuts[-1] > limit and start > cuts[-1]:
                cuts.append(start)
        return list(pairwise([*cuts, self.ends[-1]]))

    def keys(self, begin: int, end: int) -> np.ndarray:
        """The tokens that a run attends to: the prefix that it shares, and then its own."""
        return np.flatnonzero(self.seen_until[:end] > begin)

    def mask(self, begin: int, end: int) -> Tensor | None:
        """[queries, keys], added to a run's scores. A long run is one span, and so just causal."""
        if end - begin > max(DIRECT_TOKENS, GROUP_TOKENS):
            return None
        query, key = np.arange(begin, end)[:, None], self.keys(begin, end)
        visible = (key <= query) & (query < self.seen_until[key])
        return to_device(np.where(visible, 0, -np.inf), self.device, torch.float32)

    @cached_property
    def layout(self) -> tuple[Tensor, list[int], list[int], list[Tensor | None]]:
        """All the runs' keys, end to end; and each run's number of queries, of keys, and mask."""
        runs = self.runs(GROUP_TOKENS)
        keys, masks = [self.keys(*run) for run in runs], [self.mask(*run) for run in runs]
        index = to_device(np.concatenate(keys), self.device)
        return index, [end - begin for begin, end in runs], [len(x) for x in keys], masks

    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """q [T, heads, D], and k and v [T, kv heads, D] → [T, heads, D]"""
        index, n_queries, n_keys, masks = self.layout
        keys, values = (x.index_select(0, index).split(n_keys) for x in (k, v))
        runs = zip(q.split(n_queries), keys, values, masks, strict=True)
        return torch.cat([masked_attention(*run, scale) for run in runs])


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """A tensor from the host's numbers. Through pinned memory, it need not wait for a busy GPU."""
    x = torch.as_tensor(values if torch.is_tensor(values) else np.asarray(values), dtype=dtype)
    if device.type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)
    return x if x.device == device else x.to(device)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)  # [heads, L, D]
    (heads, length, _), n_keys = q.shape, k.shape[1]
    if mask is not None and q.is_cpu and n_keys <= DIRECT_TOKENS:
        # On a CPU in bf16, two plain matrix products are three times as fast as torch's kernel.
        q = q.reshape(len(k), -1, q.shape[-1])  # query heads that share a key head, end to end
        mask = mask.to(q.dtype).repeat(heads // len(k), 1)
        out = torch.baddbmm(mask, q, k.mT, alpha=scale).softmax(-1) @ v
    else:
        k, v = (x.repeat_interleave(heads // len(x), dim=0) for x in (k, v))
        if mask is None:  # `is_causal` wants a query for every key, so the prefix gets blank ones
            q = F.pad(q, (0, 0, n_keys - length, 0))
        else:
            mask = mask.to(q.dtype)
        out = F.scaled_dot_product_attention(
            q[None], k[None], v[None], mask, is_causal=mask is None, scale=scale
        )[0, :, -length:]
    return out.reshape(heads, length, -1).transpose(0, 1)


def packed_inputs(ids: Tensor, positions: Tensor, packing: Any) -> dict[str, Any]:
    """The arguments with which a model's attention layers call `packing.attend`."""
    # Given any mask of four dimensions, transformers does not build its own dense one.
    placeholder = ids.new_ones((1, 1, 1, 1), dtype=torch.bool)
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": placeholder}
    return inputs | {"packing": packing, "use_cache": False}
