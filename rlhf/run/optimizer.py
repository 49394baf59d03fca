"""What a script hands to PyTorch's optimizer and schedule."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from rlhf.ddp import world_size
from rlhf.flags.groups import OptimizerFlags
from rlhf.messages import UserError


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """The weights that train, as parameter groups: matrices decay, and biases and norms do not."""
    trained = [p for p in model.parameters() if p.requires_grad]
    if not trained:
        raise UserError("no weight is left to train. Raise --num_layers_unfrozen.")
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def warmup_and_decay(args: OptimizerFlags, total_steps: int) -> Callable[[int], float]:
    """For `LambdaLR`: from the steps done to a factor. As in transformers, warm-up starts at 0."""

    def factor(done: int) -> float:
        if done < args.warmup_steps:
            return done / args.warmup_steps
        progress = (done - args.warmup_steps) / max(total_steps - args.warmup_steps, 1)
        factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return factors.get(args.lr_scheduler_type, 1.0)

    return factor


def sharded(optimizer: Optimizer) -> Any:
    """A new optimizer like this one, whose state is divided over the ranks (ZeRO stage 1)."""
    if world_size() == 1:
        return optimizer
    from torch.distributed.optim import ZeroRedundancyOptimizer

    accepted = inspect.signature(type(optimizer)).parameters
    defaults = {name: x for name, x in optimizer.defaults.items() if name in accepted}
    return ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer), **defaults)


def local_part(optimizer: Optimizer) -> Optimizer:
    """Of a sharded optimizer, the one that holds this rank's state. Of any other, itself."""
    return getattr(optimizer, "optim", optimizer)


def is_sharded(thing: Any) -> bool:
    return isinstance(thing, Optimizer) and thing is not local_part(thing)


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [p for group in optimizer.param_groups for p in group["params"]]
