"""What a script needs around its loop: ranks, sampling, rewards, logs and checkpoints."""

from rlhf.run.conversations import converse
from rlhf.run.process.launch import launch
from rlhf.run.reward_functions import checks_columns, from_trl
from rlhf.run.run import Run
from rlhf.run.sampler import PolicySampler
from rlhf.run.samples import Sample
from rlhf.run.scoring import Reward

__all__ = [
    "PolicySampler",
    "Reward",
    "Run",
    "Sample",
    "checks_columns",
    "converse",
    "from_trl",
    "launch",
]
