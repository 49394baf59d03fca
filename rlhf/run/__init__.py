"""What a script needs around its loop: ranks, sampling, rewards, logs and checkpoints."""

from typing import Any

from rlhf.ddp import Metrics, world_size
from rlhf.run.launch import launch
from rlhf.run.metrics import mean_of, mean_over_tokens
from rlhf.run.rewards import Reward
from rlhf.run.run import Run
from rlhf.run.sampler import PolicySampler, Sample

__all__ = ["Metrics", "PolicySampler", "Reward", "Run", "Sample", "launch", "world_size"]
__all__ += ["mean_of", "mean_over_tokens", "Sampler"]  # noqa: F822


def __getattr__(name: str) -> Any:
    if name != "Sampler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rlhf.compat.run import Sampler  # loaded only by the old programs that ask for it

    return Sampler
