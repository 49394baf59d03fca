"""A batched sampler with a KV cache. It ignores the checkpoint's own generation settings."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.attention import to_device
from rlhf.decoding import Prediction
from rlhf.model import Policy
from rlhf.probe import choose_decoder
from rlhf.speed.weights import decoding_weights

STEPS_AHEAD = {"cuda": 8}  # that a device takes before the host looks for sequences that have ended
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
    e = to_device(noise, probs.device, torch.float32)
    block = (blocks.sum(-1) / e[:, 0]).argmax(-1)
    within = blocks[torch.arange(len(blocks), device=probs.device), block]
    return block * side + (within / e[:, 1]).argmax(-1)


@dataclass
class Job:
    """One sample under way."""

    prompt: list[int]
    rng: np.random.RandomState
    completion: Completion = field(default_factory=Completion)


def extend(completion: Completion, tokens: list[int], tokenizer: Any, sampling: Sampling) -> None:
    """Add tokens, up to the first that is an end token or completes a stop string."""
    ids, stops = completion.ids, sampling.stop_sequences
    for token in tokens:
        ids.append(token)
        if token in sampling.end_ids:
            completion.ended = True
            break

    def stops_within(count: int) -> bool:
        text = tokenizer.decode(ids[:count], skip_special_tokens=True)
        return any(stop in text for stop in stops)

    if stops and stops_within(len(ids)):
        completion.ended = True
        while stops_within(len(ids) - 1):
            ids.pop()


def text_of(completion: Completion, tokenizer: Any, sampling: Sampling) -> str:
    written = [token for token in completion.ids if token not in sampling.end_ids]
    text = tokenizer.decode(written, skip_special_tokens=True)
    return trim_at_stop(text, sampling.stop_sequences)


def fill_gaps(going: list[int]) -> list[int]:
    """The same places, in the order that moves fewest: the last ones fill the gaps."""
    stay, last = set(going), [place for place in going if place >= len(going)]
    return [place if place in stay else last.pop() for place in range(len(going))]


@torch.no_grad()
def generate(
    policy: Policy,
    tokenizer: Any,
    prompts: list[list[int]],
    seeds: list[list[int]],  # one for each prompt, so that no sample depends on its neighbours
    sampling: Sampling,
    steer: Steer | None = None,
    on_text: Callable[[str], None] | None = None,  # called with the text so far, for streaming
    batch_size: int | None = None,  # samples under way at one time; if unset, all
) -> list[Completion]:
    jobs = [Job(p, np.random.RandomState(seed)) for p, seed in zip(prompts, seeds, strict=True)]
    places = min(batch_size or len(jobs), len(jobs))
    capacity = max(map(len, prompts), default=0) + sampling.max_new_tokens
    ahead = 1 if on_text else STEPS_AHEAD.get(policy.device.type, 1)

    def next_tokens(prediction: Prediction, jobs: list[Job]) -> Tensor:
        logits = prediction[0] if steer is None else steer(*prediction)
        probs = next_token_probs(logits, sampling.temperature, sampling.top_k, sampling.top_p)
        return draw(probs, [job.rng for job in jobs])

    def room(job: Job) -> int:
        return 0 if job.completion.ended else sampling.max_new_tokens - len(job.completion.ids)

    waiting = deque(filter(room, jobs))
    active: list[Job] = []
    tokens = torch.zeros(0, dtype=torch.long, device=policy.device)  # each active job's last
    with decoding_weights(policy):
        decoder = choose_decoder(policy, capacity)(policy, places, capacity)
        while waiting or active:
            free = places - len(active)
            # A prefill holds the others up, so it waits until a quarter of the places are free.
            if waiting and free >= (places / 4 if decoder.refills else places):
                served = [waiting.popleft() for _ in range(min(free, len(waiting)))]
                drawn = [next_tokens(decoder.prefill([job.prompt for job in served]), served)]
                active, tokens = active + served, torch.cat([tokens, *drawn])
            else:
                served, drawn = active, []
                for _ in range(min(ahead, *map(room, active))):
                    tokens = next_tokens(decoder.decode_step(tokens), active)
                    drawn.append(tokens)

            new_tokens = torch.stack(drawn, 1).tolist()  # the only wait for the device
            for job, new in zip(served, new_tokens, strict=True):
                extend(job.completion, new, tokenizer, sampling)
                if on_text:
                    on_text(text_of(job.completion, tokenizer, sampling))

            order = fill_gaps([place for place, job in enumerate(active) if room(job)])
            if len(order) < len(active):  # finished samples cost nothing more
                decoder.keep(order)
                active, tokens = [active[i] for i in order], tokens[to_device(order, tokens.device)]

    for job in jobs:
        job.completion.text = text_of(job.completion, tokenizer, sampling)
    return [job.completion for job in jobs]
