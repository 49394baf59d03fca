"""A batched sampler with a KV cache. It ignores the checkpoint's own generation settings."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf import versions
from rlhf.lora import is_linear
from rlhf.memory import recycled_like
from rlhf.model import Policy

Steer = Callable[[Tensor, Tensor], Tensor]  # (logits, hidden) → logits


@dataclass
class Sampling:
    max_new_tokens: int
    end_ids: list[int]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop_sequences: list[str] = field(default_factory=list)


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # as sampled, with whatever ended them
    text: str = ""  # without special tokens or a stop string
    ended: bool = False  # false if it ran out of room


def trim_at_stop(text: str, stops: list[str]) -> str:
    found = [text.index(stop) for stop in stops if stop in text]
    return text[: min(found)].rstrip() if found else text


def next_token_probs(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """[B, V] → [B, V]. Ties at a cut stay; what `top_p` leaves is not normalised again."""
    if temperature == 0:
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    probs = (logits if temperature == 1 else logits / temperature).softmax(-1)
    if top_p < 1:
        ranked = probs.sort(descending=True).values
        last = (ranked.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
        probs = probs * (probs >= ranked.gather(-1, last))
    return probs


def draw(probs: Tensor, rngs: list[np.random.RandomState]) -> Tensor:
    """One token for each row, from that row's own random numbers.

    With exponential noise e, argmax(p / e) is a draw from p that rounding seldom changes. Drawing
    one of √V blocks, and then a token in it, needs 2√V random numbers instead of V.
    """
    side = math.isqrt(probs.shape[1] - 1) + 1
    blocks = F.pad(probs, (0, side * side - probs.shape[1])).view(-1, side, side)
    noise = np.stack([rng.standard_exponential((2, side)) for rng in rngs])
    e = torch.from_numpy(noise).float().to(probs.device)
    block = (blocks.sum(-1) / e[:, 0]).argmax(-1)
    within = blocks[torch.arange(len(blocks), device=probs.device), block]
    return block * side + (within / e[:, 1]).argmax(-1)


@contextmanager
def cast_once(policy: Policy) -> Iterator[None]:
    """Hold the linear layers in the compute type, which autocast would redo for every token."""
    read = torch.nn.ModuleList([policy.net, *getattr(policy.heads, "read_in_decoding", ())])
    layers: list[Any] = [layer for layer in read.modules() if is_linear(layer)]
    weights = {
        (layer, name): p
        for layer in layers
        for name, p in layer.named_parameters()
        if layer.weight.is_floating_point() and p.dtype != policy.dtype
    }
    if policy.device.type == "cuda":  # only if the copies leave as much again for the KV cache
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        needed = sum(p.numel() * policy.dtype.itemsize for p in weights.values())
        weights = weights if 2 * needed < torch.cuda.mem_get_info()[0] + cached else {}
    try:
        # Stand-ins: changing the type of a parameter's own data would cut it off from DDP.
        for (layer, name), p in weights.items():
            cast = recycled_like(p, policy.dtype).copy_(p)
            setattr(layer, name, torch.nn.Parameter(cast, requires_grad=False))
        with policy.autocast():
            yield
    finally:
        for (layer, name), p in weights.items():
            setattr(layer, name, p)


@torch.no_grad()
def generate(
    policy: Policy,
    tokenizer: Any,
    prompts: list[list[int]],
    seeds: list[list[int]],  # one for each prompt, so that no row depends on its neighbours
    sampling: Sampling,
    steer: Steer | None = None,
    on_text: Callable[[str], None] | None = None,  # called with the text so far, for streaming
) -> list[Completion]:
    from transformers import DynamicCache

    width = max(map(len, prompts))  # pad on the left, so that all rows grow at the same end
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=policy.device)
    mask = ids.new_tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
    cache = DynamicCache(config=policy.net.config)
    keyword = versions.cache_keyword(policy.net.base_model) or "cache"
    takes_positions = "position_ids" in inspect.signature(policy.net.base_model.forward).parameters
    completions = [Completion() for _ in prompts]
    active = [(c, np.random.RandomState(seed)) for c, seed in zip(completions, seeds, strict=True)]

    with cast_once(policy):
        for n in range(1, sampling.max_new_tokens + 1):
            inputs = {"input_ids": ids, "attention_mask": mask, keyword: cache, "use_cache": True}
            if takes_positions:
                inputs["position_ids"] = (mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
            logits, hidden = policy.next_token(inputs)
            logits = logits if steer is None else steer(logits, hidden)
            probs = next_token_probs(logits, sampling.temperature, sampling.top_k, sampling.top_p)
            tokens = draw(probs, [rng for _, rng in active])

            for (completion, _), token in zip(active, tokens.tolist(), strict=True):
                completion.ids.append(token)
                completion.ended = token in sampling.end_ids
                last = completion.ended or n == sampling.max_new_tokens
                if last or sampling.stop_sequences or on_text:
                    written = completion.ids[:-1] if completion.ended else completion.ids
                    text = tokenizer.decode(written, skip_special_tokens=True)
                    completion.text = trim_at_stop(text, sampling.stop_sequences)
                    completion.ended |= completion.text != text
                if on_text:
                    on_text(completion.text)

            going = [i for i, (completion, _) in enumerate(active) if not completion.ended]
            if not going:
                break
            if len(going) < len(active):  # finished rows cost nothing more
                keep = ids.new_tensor(going)
                cache.reorder_cache(keep)
                active, tokens, mask = [active[i] for i in going], tokens[keep], mask[keep]
            ids, mask = tokens[:, None], F.pad(mask, (0, 1), value=1)
    return completions
