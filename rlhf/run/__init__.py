"""What every run needs round its loop: ranks, the optimizer, sampling, logs and checkpoints."""

from rlhf.run.distributed import Metrics, mean_of
from rlhf.run.launch import launch
from rlhf.run.run import Run
from rlhf.run.sampler import Sample, Sampler

__all__ = ["Metrics", "Run", "Sample", "Sampler", "launch", "mean_of"]
