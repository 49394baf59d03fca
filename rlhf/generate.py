"""Sampling, one token at a time. It ignores the checkpoint's own generation settings."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf import UserError, noise
from rlhf.attention import to_device
from rlhf.model import Policy
from rlhf.text import answer_text, stop_filter

Prediction = tuple[Tensor, Tensor]  # the next token's logits [B, V], and the hidden states [B, H]
Steer = Callable[[Tensor, Tensor], Tensor]  # (logits, hidden) → logits
NO_TOKEN = -1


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
    ids: list[int] = field(default_factory=list)  # as sampled, including any end token
    text: str = ""  # without special tokens or a stop string
    ended: bool = False  # false if it hit `max_new_tokens`
    logp: list[float] = field(default_factory=list, compare=False)  # of each id, before `top_p`


class Draw(NamedTuple):
    tokens: Tensor  # [B]
    logp: Tensor  # [B]


def next_token_probs(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """[B, V] → [B, V]. Tokens that tie at a cutoff all stay. `top_p` does not renormalise."""
    if temperature < 1e-30:  # 0, or so near it that dividing would overflow
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    probs = (logits if temperature == 1 else logits / temperature).softmax(-1)
    if top_p < 1:
        ranked = probs.sort(descending=True).values
        last = (ranked.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
        probs = probs * (probs >= ranked.gather(-1, last))
    return probs


def draw(probs: Tensor, counters: list[int]) -> Tensor:
    """One token for each row, from the random numbers at that row's counter.

    With exponential noise e, argmax(p / e) is a sample of p that rounding seldom changes. Drawing
    one of √V blocks, and then a token in it, needs 2√V random numbers instead of V.
    """
    side = math.isqrt(probs.shape[1] - 1) + 1
    blocks = F.pad(probs, (0, side * side - probs.shape[1])).view(-1, side, side)
    e = noise.exponential(to_device(counters, probs.device), 2 * side).view(-1, 2, side)
    block = (blocks.sum(-1) / e[:, 0]).argmax(-1)
    within = blocks[torch.arange(len(blocks), device=probs.device), block]
    return block * side + (within / e[:, 1]).argmax(-1)


@dataclass
class Job:
    """One sequence that is being sampled."""

    prompt: list[int]
    counters: Iterator[int]
    sampling: Sampling
    tokenizer: Any
    on_text: Callable[[str], None] | None
    on_done: Callable[[], Any] | None
    completion: Completion = field(default_factory=Completion)

    @property
    def room(self) -> int:
        """The number of tokens that may still be sampled."""
        if self.completion.ended:
            return 0
        return self.sampling.max_new_tokens - len(self.completion.ids)

    def add(self, token: int, logp: float) -> None:
        """An end token ends the sample, and so does a token that completes a stop string."""
        if token == NO_TOKEN:
            raise UserError(
                "the model's logits are not finite. If it has overflowed, try --torch_dtype "
                "float32. If training has made its weights NaN, lower --learning_rate."
            )
        completion, sampling = self.completion, self.sampling
        completion.ids.append(token)
        completion.logp.append(logp)
        completion.ended = token in sampling.end_ids
        stops = sampling.stop_sequences
        may_stop = stops and stop_filter(self.tokenizer, *stops)(token)
        if may_stop or self.on_text or not self.room:  # otherwise the text is not needed yet
            written = [token for token in completion.ids if token not in sampling.end_ids]
            completion.text, stopped = answer_text(self.tokenizer, self.prompt, written, stops)
            completion.ended |= stopped
        if self.on_text:
            self.on_text(completion.text)
        if self.on_done and not self.room:
            self.on_done()


def predict(policy: Policy, sequences: list[list[int]]) -> Prediction:
    """Run the model on whole sequences, and return the outputs at their last tokens."""
    width = max(map(len, sequences))
    ids = to_device([s + [0] * (width - len(s)) for s in sequences], policy.device)
    last = to_device([i * width + len(s) - 1 for i, s in enumerate(sequences)], policy.device)
    return policy.next_token({"input_ids": ids, "use_cache": False}, at=last)


def choose(prediction: Prediction, jobs: list[Job], steer: Steer | None) -> Draw:
    """The next token of each job, or NO_TOKEN where its logits are not finite."""
    logits, hidden = prediction
    if steer:
        logits = steer(logits, hidden)
    sampling = jobs[0].sampling
    probs = next_token_probs(logits, sampling.temperature, sampling.top_k, sampling.top_p)
    tokens = draw(probs, [next(job.counters) for job in jobs])
    # A draw from NaNs may lie beyond the vocabulary.
    logp = probs.gather(1, tokens.clamp(max=probs.shape[1] - 1)[:, None]).squeeze(1).log()
    finite = logits.amax(-1).isfinite()  # raising here would need a GPU sync
    return Draw(tokens.where(finite, NO_TOKEN), logp)


def decode(policy: Policy, jobs: list[Job], steer: Steer | None, batch_size: int | None) -> None:
    """Sample until all jobs end. With no KV cache, each token takes a full forward pass."""
    while active := [job for job in jobs if job.room][:batch_size]:
        with policy.autocast():
            prediction = predict(policy, [job.prompt + job.completion.ids for job in active])
            tokens, logps = choose(prediction, active, steer)
        for job, token, logp in zip(active, tokens.tolist(), logps.tolist(), strict=True):
            job.add(token, logp)


@torch.no_grad()
def generate(
    policy: Policy,
    tokenizer: Any,
    prompts: list[list[int]],
    seeds: list[list[int]],  # one for each prompt, so that a sample does not depend on its batch
    sampling: Sampling,
    steer: Steer | None = None,
    on_text: Callable[[str], None] | None = None,  # called with the text so far, for streaming
    batch_size: int | None = None,  # sequences decoded at a time. Default: to suit the device
    on_done: Callable[[], Any] | None = None,  # called as each sample ends, for a progress bar
) -> list[Completion]:
    """A completion of each prompt. A loaded policy gives the same ones faster, with a KV cache."""
    jobs = [
        Job(prompt, noise.counters(seed), sampling, tokenizer, on_text, on_done)
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    (policy.fast_decode or decode)(policy, jobs, steer, batch_size or None)
    return [job.completion for job in jobs]
