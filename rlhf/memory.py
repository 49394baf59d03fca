"""The first release's path to `keep_freed_memory`."""

from rlhf.speed.memory import keep_freed_memory

__all__ = ["keep_freed_memory"]
