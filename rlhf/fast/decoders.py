"""Decoders: a language model run one token at a time. `scheduler.py` feeds them.

`prefill` reads whole prompts and `decode_step` one more token of each sequence. Both return the
next token's logits [B, V] and the hidden states [B, H]. `keep` drops or repeats sequences.
The first decoder here is the definition; each later one is faster, and serves fewer models.
"""

import functools
import inspect
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.attention import Packing, attend_at_end, common_prefix, packed_inputs, to_device
from rlhf.fast import prompt_cache
from rlhf.fast.cuda import capture, decode_kernel
from rlhf.fast.gpu_packing import packing_for
from rlhf.fast.probes import batch_limit, ordinary_tokens, relative_error
from rlhf.generate import Prediction, predict
from rlhf.messages import first_line, notice
from rlhf.model import Policy

PREFILL_TOKENS = {"cpu": 1024}  # in one forward pass, to stay in cache; elsewhere 8,192
CACHE_BLOCK = 16  # tokens by which a CPU's cache grows and shrinks


class Decoder:
    """No cache: every step reads the whole sequences again. Slow, and right for any model."""

    refills = False  # whether prompts may join while other sequences are under way

    def __init__(self, policy: Policy, places: int, capacity: int) -> None:
        """For up to `places` sequences at a time, each of up to `capacity` tokens."""
        self.policy, self.places, self.capacity = policy, places, capacity

    def prefill(self, prompts: list[list[int]]) -> Prediction:
        self.sequences = prompts
        return predict(self.policy, prompts)

    def decode_step(self, tokens: Tensor) -> Prediction:
        pairs = zip(self.sequences, tokens.tolist(), strict=True)
        return self.prefill([[*sequence, token] for sequence, token in pairs])

    def keep(self, order: list[int]) -> None:
        self.sequences = [self.sequences[i] for i in order]


class PaddedDecoder(Decoder):
    """transformers' own cache. Padding is on the left, so all sequences grow at the same end."""

    def prefill(self, prompts: list[list[int]]) -> Prediction:
        policy, width = self.policy, max(map(len, prompts))
        ids = to_device([[0] * (width - len(p)) + p for p in prompts], policy.device)
        self.mask = to_device([[0] * (width - len(p)) + [1] * len(p) for p in prompts], ids.device)
        self.cache = rounding_cache(policy.dtype)(config=policy.net.config)
        return self.forward(ids)

    def decode_step(self, tokens: Tensor) -> Prediction:
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self.forward(tokens[:, None])

    def keep(self, order: list[int]) -> None:
        index = to_device(order, self.policy.device)
        self.cache.reorder_cache(index)
        self.mask = self.mask[index]

    def forward(self, ids: Tensor) -> Prediction:
        backbone = self.policy.net.base_model
        inputs = {"input_ids": ids, "attention_mask": self.mask, "use_cache": True}
        inputs[cache_keyword(backbone)] = self.cache
        if takes(type(backbone).forward, "position_ids"):
            inputs["position_ids"] = (self.mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        return self.policy.next_token(inputs)


@functools.cache
def takes(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def cache_keyword(backbone: Any) -> str:
    """The name under which a model takes its cache. Its **kwargs would swallow a wrong one."""
    for name in ("cache", "past_key_values", "cache_params"):
        if takes(type(backbone).forward, name):
            return name
    raise NotImplementedError("it takes no cache that we know")


@functools.cache
def rounding_cache(dtype: torch.dtype) -> type:
    """Rotary embeddings leave keys in fp32, which would double a plain `DynamicCache`."""
    from transformers import DynamicCache

    class RoundingCache(DynamicCache):
        def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
            return super().update(keys.to(dtype), values.to(dtype), *args, **kwargs)

    return RoundingCache


class PackedDecoder(Decoder):
    """Our attention function owns the cache, so a prompt can join without padding the rest."""

    refills = True

    def __init__(self, policy: Policy, places: int, capacity: int) -> None:
        super().__init__(policy, places, capacity)
        self.cache: dict[Any, list[Tensor]] = {}  # layer → keys, values: [places, kv heads, L, D]
        self.width = capacity  # that L
        self.lengths: list[int] = []  # of the sequences, which fill the first places
        # The lengths again, on the device.
        self.positions = torch.zeros(places, dtype=torch.long, device=policy.device)
        self.kernel = decode_kernel(policy.device, policy.dtype)
        self.direct = policy.device.type == "cpu" and not self.kernel  # see `StepAttention`

    def fit_cache(self, length: int) -> None:
        """Plain products would first copy a slice of the cache, so they get a short, whole one."""
        width = min(length + -length % CACHE_BLOCK, self.capacity)
        if self.direct and width != self.width:
            for pair in self.cache.values():
                pair[:] = [F.pad(x, (0, 0, 0, width - self.width)) for x in pair]
            self.width = width

    def prefill(self, prompts: list[list[int]]) -> Prediction:
        """As in training, a prefix that neighbours have in common is read once."""
        limit, first = PREFILL_TOKENS.get(self.policy.device.type, 8192), len(self.lengths)
        self.lengths += map(len, prompts)
        self.fit_cache(max(self.lengths))
        self.positions[: len(self.lengths)] = to_device(self.lengths, self.policy.device)

        earlier, predictions = prompt_cache.current.get(), []
        found = [earlier.find(self.policy, prompt) if earlier else (0, {}) for prompt in prompts]
        continues, start = any(n for n, _ in found), 0
        while rest := prompts[start:]:
            shared = [0, *map(common_prefix, rest, rest[1:])]
            shared = [n for n, _ in found[start:]] if continues else shared
            spans = [(n, len(prompt) - n) for n, prompt in zip(shared, rest, strict=True)]
            ends = list(accumulate(own for _, own in spans))
            count = bisect_right(ends, max(limit, ends[0]))
            pasts = [past for _, past in found[start : start + count]] if continues else None
            predictions.append(self.read(rest[:count], spans[:count], first + start, pasts))
            start += count
        for place, prompt in enumerate(prompts, first):
            if earlier:
                earlier.add(self.policy, prompt, self.cache, place)
        logits, hidden = map(torch.cat, zip(*predictions, strict=True))
        return logits, hidden

    def read(
        self,
        prompts: list[list[int]],
        spans: list[tuple[int, int]],
        first: int,
        pasts: list[prompt_cache.Past] | None,
    ) -> Prediction:
        """One packed forward pass over prompts, which go to the places from `first` on.

        A span's shared tokens are those of its neighbour or, if `pasts` are given, of its past.
        """
        device = self.policy.device
        own = [(prompt, shared) for prompt, (shared, _) in zip(prompts, spans, strict=True)]
        ids = [token for prompt, shared in own for token in prompt[shared:]]
        positions = [p for prompt, shared in own for p in range(shared, len(prompt))]
        attention: Any
        if pasts:
            sizes = [size for _, size in spans]
            attention, last = ContinuedAttention(self, first, sizes, pasts), np.cumsum(sizes) - 1
        else:
            packing = packing_for(spans, device)
            copies = [  # from where in the row, to which place, and to which position there
                np.stack([tokens, np.full_like(tokens, first + i), np.arange(len(tokens))])
                for i, tokens in enumerate(packing.places)
            ]
            attention = PrefillAttention(self, packing, *to_device(np.hstack(copies), device))
            last = np.array([places[-1] for places in packing.places])
        inputs = packed_inputs(to_device([ids], device), to_device([positions], device), attention)
        return self.policy.next_token(inputs, at=to_device(last, device))

    def cache_of(self, layer: Any, k: Tensor, v: Tensor) -> list[Tensor]:
        """A layer's keys and values. The first prefill shows their shapes, and allocates them."""
        if layer not in self.cache:
            shape = (self.places, k.shape[1], self.width)
            like = (for_scores(k) if self.direct else k, v)
            self.cache[layer] = [x.new_zeros(*shape, x.shape[-1]) for x in like]
        return self.cache[layer]

    def decode_step(self, tokens: Tensor) -> Prediction:
        self.lengths = [length + 1 for length in self.lengths]
        self.fit_cache(max(self.lengths))
        logits, hidden = self.forward(tokens, self.width if self.direct else max(self.lengths))
        self.positions[: len(tokens)] += 1
        return logits.clone(), hidden.clone()  # the caller's own, to keep or to change

    def forward(self, tokens: Tensor, length: int) -> Prediction:
        """Its shapes depend only on the batch and `length`, and it never waits for the device."""
        positions = self.positions[: len(tokens)]
        visible = torch.arange(length, device=tokens.device) <= positions[:, None]  # [B, length]
        mask = torch.where(visible, 0, -torch.inf).to(self.policy.dtype)[:, None, None]
        places = torch.arange(len(tokens), device=tokens.device)
        attention = StepAttention(self.cache, places, positions, mask, self.kernel, self.direct)
        return self.policy.next_token(packed_inputs(tokens[:, None], positions[:, None], attention))

    def keep(self, order: list[int]) -> None:
        if moves := [(new, old) for new, old in enumerate(order) if new != old]:
            new, old = to_device(moves, self.policy.device).T
            for x in (self.positions, *(x for pair in self.cache.values() for x in pair)):
                x[new] = x[old]
        self.lengths = [self.lengths[i] for i in order]
        self.positions[len(order) :] = 0


def for_scores(x: Tensor) -> Tensor:
    """In fp32 at least. Attention scores can be in the hundreds, where bf16 steps by 1 or more."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass
class PrefillAttention:
    """Packed attention that also copies the key and value of each `token` into the cache."""

    decoder: PackedDecoder
    packing: Packing
    token: Tensor
    place: Tensor
    position: Tensor

    def attend(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int
    ) -> Tensor:
        for stored, x in zip(self.decoder.cache_of(layer, k, v), (k, v), strict=True):
            stored[self.place, :, self.position] = x[self.token].to(stored.dtype)
        return self.packing.attend(layer, q, k, v, scale, window)


@dataclass
class ContinuedAttention:
    """Each prompt's new tokens attend to its past too, and both go into the cache."""

    decoder: PackedDecoder
    first: int  # the first prompt's place
    sizes: list[int]  # each prompt's new tokens
    pasts: list[prompt_cache.Past]

    def attend(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int
    ) -> Tensor:
        outputs, cache = [], self.decoder.cache_of(layer, k, v)
        parts = zip(self.pasts, *(x.split(self.sizes) for x in (q, k, v)), strict=True)
        for place, (past, queries, *pair) in enumerate(parts, self.first):
            if past:
                both = zip(past[layer], pair, strict=True)
                pair = [torch.cat([old.to(new.dtype), new]) for old, new in both]
            for stored, x in zip(cache, pair, strict=True):
                stored[place, :, : len(x)] = x.transpose(0, 1)
            outputs.append(attend_at_end(queries, pair[0], pair[1], scale, window))
        return torch.cat(outputs)


@dataclass
class StepAttention:
    """Each sequence's new token joins the cache at its own position, and attends to all of it."""

    cache: dict[Any, list[Tensor]]
    places: Tensor  # [B]
    positions: Tensor  # [B]
    mask: Tensor  # [B, 1, 1, length], added to the scores
    kernel: Callable[..., Tensor] | None  # on a GPU, all of `attend` in one launch
    direct: bool = False  # two plain products: on a CPU in bf16, faster than torch's kernel

    def attend(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int
    ) -> Tensor:
        """q [B, heads, D], and k and v [B, kv heads, D] → [B, heads, D]"""
        if self.kernel and k.shape == v.shape:
            return self.kernel(q, k, v, *self.cache[layer], self.positions, scale, window)
        mask, length = self.mask, self.mask.shape[-1]
        if 0 < window < length:
            too_old = torch.arange(length, device=q.device) <= self.positions[:, None] - window
            mask = mask.masked_fill(too_old[:, None, None], -torch.inf)
        keys, values = (x[: len(q), :, :length] for x in self.cache[layer])
        for stored, x in ((keys, k), (values, v)):
            stored[self.places, :, self.positions] = x.to(stored.dtype)
        # Query heads that share a key head pose as several queries, so no key is repeated.
        q = q.unflatten(1, (k.shape[1], -1))
        if not self.direct:
            out = F.scaled_dot_product_attention(q, keys, values, mask, scale=scale)
            return out.flatten(1, 2)
        mask = mask.expand(-1, k.shape[1], -1, -1)
        operands = (for_scores(x).flatten(0, 1) for x in (mask, q, keys.mT))
        with torch.autocast("cpu", enabled=False):
            weights = torch.baddbmm(*operands, alpha=scale).softmax(-1).to(values.dtype)
        return (weights @ values.flatten(0, 1)).view(len(q), -1, v.shape[-1])


class GraphedDecoder(PackedDecoder):
    """The same step, replayed as a CUDA graph: one launch in place of a thousand."""

    def __init__(self, policy: Policy, places: int, capacity: int) -> None:
        super().__init__(policy, places, capacity)
        self.tokens = torch.zeros_like(self.positions)  # a graph reads fixed addresses
        self.graphs: dict[int, Any] = {}  # one for each power-of-two batch from 32 up

    def forward(self, tokens: Tensor, length: int) -> Prediction:
        n = len(tokens)
        self.tokens[:n] = tokens
        size = min(max(2 ** (n - 1).bit_length(), 32), self.places)  # its spare places idle
        if size not in self.graphs:
            step = functools.partial(super().forward, self.tokens[:size], self.capacity)
            self.graphs[size] = capture(step)
        logits, hidden = self.graphs[size]()
        return logits[:n], hidden[:n]


def choose_decoder(policy: Policy, length: int) -> type[Decoder]:
    """The fastest that gives the model's own logits, for sequences of up to `length` tokens."""
    limit = batch_limit(policy)
    if length > limit:  # cached keys would go stale when a sequence passes it
        if Decoder not in policy.decoders:
            notice(f"past {limit} tokens this model samples slowly, with no cache")
        policy.decoders[Decoder] = True
        return Decoder
    packs = policy.packed and length <= policy.window
    if policy.packed and not packs and PaddedDecoder not in policy.decoders:
        notice(f"past {policy.window} tokens this model samples with transformers' slower cache")
    candidates = [
        (GraphedDecoder, packs and policy.device.type == "cuda", "CUDA graphs"),
        (PackedDecoder, packs, "our KV cache"),
        (PaddedDecoder, True, "any cache, which is slow"),
    ]
    for kind, applies, name in candidates:
        if applies and kind not in policy.decoders:
            reason = why_not_decoded(policy, kind)
            policy.decoders[kind] = reason is None
            if reason:
                notice(f"{type(policy.net).__name__} samples without {name}: {reason}")
        if applies and policy.decoders[kind]:
            return kind
    return Decoder


def why_not_decoded(policy: Policy, kind: type[Decoder]) -> str | None:
    a, b, c = ordinary_tokens(policy)

    prompts, tokens = [[c, a, b, b], [c, b, a], [b]], [b, a, c]
    orders = [[0, 1, 2], [2, 1], [0, 1, 0]]  # of the sequences that go on at each step

    def centred(logits: Tensor) -> Tensor:
        return logits - logits.mean(1, keepdim=True)  # a softmax ignores a shift

    sequences, seen = prompts, [*prompts]
    for order in orders:
        sequences = [[*sequences[i], token] for i, token in zip(order, tokens, strict=False)]
        seen += sequences
    want = centred(predict(policy, seen)[0])
    try:
        decoder = kind(policy, places=3, capacity=7)
        logits = [decoder.prefill(prompts)[0].clone()]
        for order in orders:
            decoder.keep(order)
            step = to_device(tokens[: len(order)], policy.device)
            logits.append(decoder.decode_step(step)[0].clone())
        error = relative_error(centred(torch.cat(logits)), want)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # a model that rejects a cache may raise anything
        return first_line(failure)
    exact = error < (1e-3 if policy.dtype.itemsize >= 4 else 1e-1)
    return None if exact else "that changes its logits"
