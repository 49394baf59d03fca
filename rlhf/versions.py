"""Every difference between the supported versions of torch and transformers. Internal."""

import functools
import importlib.metadata
import inspect
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def installed() -> dict[str, str | None]:
    """For a run's record. `datasets` is needed only for the hub's data sets, so it may be None."""
    found: dict[str, str | None] = {"torch": str(torch.__version__)}  # with its build, as +cu130
    for name in ("transformers", "datasets", "numpy"):
        found[name] = next((d.version for d in importlib.metadata.distributions(name=name)), None)
    return found | {"python": platform.python_version()}


@functools.cache
def takes(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def no_buffer_sync() -> dict[str, Any]:
    """DDP's option against broadcasting buffers in every forward. torch 2.13 renamed it."""
    new = takes(DistributedDataParallel, "forward_sync_buffers")
    return {"forward_sync_buffers" if new else "broadcast_buffers": False}


def grouped_queries(varlen_attn: Callable[..., Any]) -> dict[str, Any]:
    """Its option to accept fewer key heads than query heads. torch 2.11 does so unasked."""
    return {"enable_gqa": True} if takes(varlen_attn, "enable_gqa") else {}


def cache_keyword(backbone: Any) -> str:
    """The name under which a model takes its cache. Its **kwargs would swallow a wrong one."""
    for name in ("cache", "past_key_values", "cache_params"):
        if takes(type(backbone).forward, name):
            return name
    raise NotImplementedError("it takes no cache that we know")
