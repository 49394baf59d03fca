"""Settings that hold for the whole process, which is why only `launch` makes them."""

import ctypes
import gc
import os
import platform

import torch


def keep_freed_memory() -> None:
    """On a CPU, fresh pages can cost more than the arithmetic done in them, so reuse freed ones."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        m_mxfast, m_trim_threshold, m_mmap_max = 1, -1, -4
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)
        libc.mallopt(m_mxfast, 0)  # small free blocks would keep large ones from joining
        # Each new shape of matrix product is compiled and kept, by default a thousand of them.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "128")


def tune_process() -> None:
    keep_freed_memory()
    gc.set_threshold(20_000)  # imports and tokenizing make millions of objects, and few cycles
    # cuDNN plans its attention anew for every shape, and ours change with every batch and token.
    torch.backends.cuda.enable_cudnn_sdp(False)
