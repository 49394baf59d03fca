"""What a script needs around its loop: ranks, sampling, rewards, logs and checkpoints."""

from rlhf.flags.groups import world_size
from rlhf.run.launch import launch
from rlhf.run.legacy import Sampler
from rlhf.run.metrics import Metrics, mean_of, mean_over_tokens
from rlhf.run.run import Run
from rlhf.run.sampler import PolicySampler, Sample
from rlhf.run.scoring import Reward

__all__ = [
    "Metrics",
    "PolicySampler",
    "Reward",
    "Run",
    "Sample",
    "Sampler",
    "launch",
    "mean_of",
    "mean_over_tokens",
    "world_size",
]
