"""Random numbers that are a pure function of a counter, so that any device can compute them.

Each sample has its own range of counters. It then depends neither on its batch nor on the ranks.
"""

import hashlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

PER_TOKEN = 2**16  # counters that are set aside for one draw


def counters(seed: list[int]) -> Iterator[int]:
    """For each token of a sample, the first counter of its draw."""
    digest = hashlib.sha256(str(list(map(int, seed))).encode()).digest()
    return itertools.count(int.from_bytes(digest[:8]) >> 2, PER_TOKEN)


def splitmix64(counter: Tensor) -> Tensor:
    """Steele et al. 2014. torch has only signed integers, whose products wrap in the same way."""
    z = counter * (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ shift_right(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ shift_right(z, 27)) * (0x94D049BB133111EB - 2**64)
    return z ^ shift_right(z, 31)


def shift_right(z: Tensor, bits: int) -> Tensor:
    """Fills with zeros, where >> would repeat the sign bit."""
    return (z >> bits) & (2 ** (64 - bits) - 1)


def exponential(first: Tensor, count: int) -> Tensor:
    """[B] counters → [B, count] samples of the standard exponential distribution."""
    bits = splitmix64(first[:, None] + torch.arange(count, device=first.device))
    uniform = shift_right(bits, 1).float() * 2**-63
    return -torch.log1p(-uniform.clamp(2**-63, 1 - 2**-24))
