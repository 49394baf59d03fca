"""Packing: all sequences in one row with no padding, where each token sees only its own sequence.

The row is a series of spans. A span omits the prefix that its sequence has in common with the
previous one, so a system message, a prompt or the start of two answers is computed only once:

    | system  prompt-1  chosen | rejected | prompt-2  chosen | rejected |
      ^^^^^^ all four sequences attend to this, and the first two to prompt-1

A loaded model's attention layers call `Packing.attend`. A bare `Policy` pads its rows instead.
On a GPU, `fast/gpu_packing.py` computes the same result with fewer kernel launches.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MIN_SHARED = 16  # tokens; two examples repeat a shorter prefix, as that is faster than sharing it
GROUP_TOKENS = 96  # short spans attend together under one mask, to save calls
DIRECT_TOKENS = 768  # above this, storing every attention weight takes too much memory


class Layout(NamedTuple):
    """The model's input for a batch of sequences, padded or packed."""

    input_ids: list[list[int]]
    position_ids: list[list[int]]
    rows: list[np.ndarray]  # for each sequence, its tokens' indices in the flattened input
    packing: "Packing | None" = None


def common_prefix(a: list[int] | str, b: list[int] | str) -> int:
    """The number of leading items that are equal."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


def spans_of(example: list[list[int]], previous: list[int]) -> list[tuple[int, int]]:
    """For each sequence: the tokens that it shares with the previous one, and the rest."""
    spans: list[tuple[int, int]] = []
    for ids in example:
        shared = common_prefix(ids, previous)
        if shared < MIN_SHARED and not spans:
            shared = 0
        spans.append((shared, len(ids) - shared))
        previous = ids
    return spans


def pack(inputs: list[list[list[int]]], device: torch.device, share: bool) -> Layout:
    """Unless `share`, only the sequences within one example share a prefix."""
    row, positions, spans, previous = list[int](), list[int](), [], list[int]()
    for example in inputs:
        for ids, (shared, own) in zip(example, spans_of(example, previous), strict=True):
            row += ids[shared:]
            positions += range(shared, shared + own)
            spans.append((shared, own))
        previous = example[-1] if share else []
    packing = Packing(spans, device)
    return Layout([row], [positions], packing.places, packing)


@dataclass
class Packing:
    spans: list[tuple[int, int]]  # each sequence's numbers of shared and of own tokens
    device: torch.device

    @cached_property
    def ends(self) -> list[int]:
        return list(accumulate(own for _, own in self.spans))

    @cached_property
    def places(self) -> list[np.ndarray]:
        """For each sequence, the indices of its tokens in the row."""
        places = [np.arange(0)]
        for (shared, own), end in zip(self.spans, self.ends, strict=True):
            places.append(np.r_[places[-1][:shared], end - own : end])
        return places[1:]

    @cached_property
    def seen_until(self) -> np.ndarray:
        """[T]: a token is visible from its own index to the end of the last span that uses it."""
        seen_until = np.zeros(self.ends[-1], int)
        for places, end in zip(self.places, self.ends, strict=True):
            seen_until[places] = end
        return seen_until

    def runs(self, limit: int) -> list[tuple[int, int]]:
        """Group whole spans into (begin, end) runs, of at most `limit` tokens if possible."""
        cuts = [0]
        for start, end in pairwise(sorted({0, *self.ends})):
            if end - cuts[-1] > limit and start > cuts[-1]:
                cuts.append(start)
        return list(pairwise([*cuts, self.ends[-1]]))

    def keys(self, begin: int, end: int) -> np.ndarray:
        """The tokens that a run attends to: its shared prefix, and then its own tokens."""
        return np.flatnonzero(self.seen_until[:end] > begin)

    def mask(self, begin: int, end: int) -> Tensor | None:
        """[queries, keys], added to a run's scores. A long run is one span, and needs no mask."""
        if end - begin > max(DIRECT_TOKENS, GROUP_TOKENS):
            return None
        query, key = np.arange(begin, end)[:, None], self.keys(begin, end)
        visible = (key <= query) & (query < self.seen_until[key])
        return to_device(np.where(visible, 0, -np.inf), self.device, torch.float32)

    @cached_property
    def layout(self) -> tuple[Tensor, list[int], list[int], list[Tensor | None]]:
        """The concatenated keys of all runs; and each run's query count, key count and mask."""
        runs = self.runs(GROUP_TOKENS)
        keys, masks = [self.keys(*run) for run in runs], [self.mask(*run) for run in runs]
        index = to_device(np.concatenate(keys), self.device)
        return index, [end - begin for begin, end in runs], [len(x) for x in keys], masks

    def attend(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0
    ) -> Tensor:
        """q [T, heads, D], and k and v [T, kv heads, D] → [T, heads, D]"""
        if self.exceeds(window):
            return self.sliding(q, k, v, scale, window)
        index, n_queries, n_keys, masks = self.layout
        keys, values = (x.index_select(0, index).split(n_keys) for x in (k, v))
        runs = zip(q.split(n_queries), keys, values, masks, strict=True)
        return torch.cat([masked_attention(*run, scale) for run in runs])

    def exceeds(self, window: int) -> bool:
        """Whether a layer's sliding window, if it has one, hides any token."""
        return 0 < window < max(map(sum, self.spans))

    def sliding(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        outputs = []
        for (_, own), end, places in zip(self.spans, self.ends, self.places, strict=True):
            if own:
                keys, values = (x.index_select(0, to_device(places, self.device)) for x in (k, v))
                outputs.append(attend_at_end(q[end - own : end], keys, values, scale, window))
        return torch.cat(outputs)


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Make a tensor on the device. With pinned memory, the copy does not wait for a busy GPU."""
    x = torch.as_tensor(values if torch.is_tensor(values) else np.asarray(values), dtype=dtype)
    if device.type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)
    return x if x.device == device else x.to(device)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)  # [heads, L, D]
    (heads, length, _), n_keys = q.shape, k.shape[1]
    if mask is not None and q.is_cpu and n_keys <= DIRECT_TOKENS:
        # On a CPU in bf16, two plain matrix products are three times as fast as torch's kernel.
        q = q.reshape(len(k), -1, q.shape[-1])  # concatenate the query heads of each key head
        mask = mask.to(q.dtype).repeat(heads // len(k), 1)
        out = torch.baddbmm(mask, q, k.mT, alpha=scale).softmax(-1) @ v
    else:
        k, v = (x.repeat_interleave(heads // len(x), dim=0) for x in (k, v))
        if mask is None:  # `is_causal` needs a query for every key, so pad the queries
            q = F.pad(q, (0, 0, n_keys - length, 0))
        else:
            mask = mask.to(q.dtype)
        out = F.scaled_dot_product_attention(
            q[None], k[None], v[None], mask, is_causal=mask is None, scale=scale
        )[0, :, -length:]
    return out.reshape(heads, length, -1).transpose(0, 1)


def attend_at_end(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
    """For the last tokens of one sequence. Each sees `window` tokens up to itself or, at 0, all."""
    positions = torch.arange(len(k), device=q.device)
    distance = positions[-len(q) :, None] - positions
    visible = (distance >= 0) & (distance < (window or len(k)))
    return masked_attention(q, k, v, torch.where(visible, 0, -torch.inf), scale)


def packed_inputs(ids: Tensor, positions: Tensor, packing: Any) -> dict[str, Any]:
    """The arguments with which a model's attention layers call `packing.attend`."""
    # Given any mask of four dimensions, transformers does not build its own dense one.
    placeholder = ids.new_ones((1, 1, 1, 1), dtype=torch.bool)
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": placeholder}
    return inputs | {"packing": packing, "use_cache": False}
