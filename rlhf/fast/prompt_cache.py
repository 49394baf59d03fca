"""The keys and values of one turn's prompts, so that the next turn reads only what is new."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from rlhf.fast.memory import free_bytes
from rlhf.model import Policy

MOST_BYTES = 2**32  # for one turn, on a device that does not report its free memory
Past = dict[Any, list[Tensor]]  # layer → keys and values, [tokens, kv heads, D]


class PromptCache:
    def __init__(self) -> None:
        self.last_turn: dict[tuple[Any, ...], Past] = {}  # by policy and then tokens
        self.this_turn: dict[tuple[Any, ...], Past] = {}
        self.bytes = 0

    def next_turn(self) -> None:
        self.last_turn, self.this_turn, self.bytes = self.this_turn, {}, 0

    def find(self, policy: Policy, prompt: list[int]) -> tuple[int, Past]:
        """The longest prompt of the last turn that this one extends: its length, and its past."""
        for length in sorted({len(key) - 1 for key in self.last_turn}, reverse=True):
            if length < len(prompt) and (past := self.last_turn.get((policy, *prompt[:length]))):
                return length, past
        return 0, {}

    def add(self, policy: Policy, prompt: list[int], cache: Past, place: int) -> None:
        """Copy a prompt from a decoder's cache, if there is room. If not, it is read again."""
        free = free_bytes(policy.device)
        if self.bytes < (MOST_BYTES if free == float("inf") else free / 2):
            past = {
                layer: [x[place, :, : len(prompt)].transpose(0, 1).clone() for x in pair]
                for layer, pair in cache.items()
            }
            self.this_turn[policy, *prompt] = past
            self.bytes += sum(x.nbytes for pair in past.values() for x in pair)


current: ContextVar[PromptCache | None] = ContextVar("prompt_cache", default=None)


@contextmanager
def caching_prompts() -> Iterator[PromptCache]:
    """The weights must not change within this block."""
    token = current.set(cache := PromptCache())
    try:
        yield cache
    finally:
        current.reset(token)
