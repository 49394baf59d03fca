"""What every run needs round its loop: ranks, the optimizer, sampling, logs and checkpoints."""

from rlhf.run.launch import launch
from rlhf.run.metrics import Metrics, mean_of, mean_over_tokens
from rlhf.run.run import Run
from rlhf.run.sampler import Sample, Sampler

__all__ = ["Metrics", "Run", "Sample", "Sampler", "launch", "mean_of", "mean_over_tokens"]
