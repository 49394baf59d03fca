"""Reusing memory on a CPU, where fresh pages can cost more than the arithmetic done in them."""

import ctypes
import os
import platform
import weakref
from collections import defaultdict

import torch
from torch import Tensor

LARGE = 2**25  # bytes
spare: dict[int, list[Tensor]] = defaultdict(list)


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the system as soon as it is freed."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        m_mxfast, m_trim_threshold, m_mmap_max = 1, -1, -4
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)
        libc.mallopt(m_mxfast, 0)  # small free blocks would keep large ones from joining
        # Each new shape of matrix product is compiled and kept, by default a thousand of them.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "128")


def recycled_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`torch.empty_like`, but a large CPU tensor takes the memory of the last one freed.

    glibc cannot: an aligned block needs a hole slightly larger than the one that it leaves.
    """
    size = x.numel() * dtype.itemsize
    if not x.is_cpu or size < LARGE:
        return torch.empty(x.shape, dtype=dtype, device=x.device)
    memory = spare[size].pop() if spare[size] else torch.empty(size, dtype=torch.uint8)
    loan = memory.numpy()
    weakref.finalize(loan, spare[size].append, memory)  # when nothing uses the tensor's storage
    return torch.from_numpy(loan).view(dtype).view(x.shape)
