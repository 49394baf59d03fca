"""A released path, kept for old programs."""

from rlhf.fast.process import keep_freed_memory as keep_freed_memory
