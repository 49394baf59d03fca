"""Checks for the mistakes that would otherwise leave a run wrong in silence."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from rlhf.ddp import gather
from rlhf.messages import UserError, notice
from rlhf.pretrained.fingerprints import few_values
from rlhf.run.optimizer import is_sharded, local_part, parameters_of
from rlhf.run.progress import Counts


class Guard:
    """Counts the updates, and compares what the optimizers train across the ranks."""

    def __init__(self, kept: dict[str, Any], names: dict[Any, str], counts: Counts) -> None:
        self.kept, self.names = kept, names  # the run's, which grow with each `keep`
        self.counts = counts
        self.unkept: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.gradients: dict[str, Tensor] = {}

    @property
    def optimizers(self) -> list[Optimizer]:
        return [x for x in self.kept.values() if isinstance(x, Optimizer)]

    @property
    def scalers(self) -> list[GradScaler]:
        return [x for x in self.kept.values() if isinstance(x, GradScaler) and x.is_enabled()]

    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """A hook on each optimizer that is kept."""
        self.counts.updates += optimizer is self.optimizers[0]
        self.counts.bad_in_a_row = 0
        if is_sharded(optimizer):
            # It sends every rank the same weights in any case, so compare the gradients.
            for p in parameters_of(optimizer):
                name = f"gradients for {self.names[p]}"
                if p.grad is not None and name not in self.gradients:
                    self.gradients[name] = few_values(p.grad).clone()

    def notice_if_unkept(self, optimizer: Optimizer) -> None:
        self.counts.updates += not self.optimizers  # no other hook counts them then
        if optimizer not in [*self.optimizers, *map(local_part, self.optimizers), *self.unkept]:
            self.unkept.add(optimizer)
            notice(
                f"an optimizer ({type(optimizer).__name__}) steps but is not in checkpoints, so "
                "--resume would reset it and its model. Give both to run.keep."
            )

    def report_untrained(self) -> None:
        trained = {p for x in [*self.unkept, *self.optimizers] for p in parameters_of(x)}
        idle = [name for p, name in self.names.items() if p.grad is not None and p not in trained]
        if idle:
            notice(
                f"no optimizer trains {idle[0]} ({len(idle)} weights in all), so their gradients "
                "pile up and distort the clipping. Freeze them, or give them to an optimizer."
            )

    def check(self) -> None:
        """Stop the run unless all ranks hold the same weights, with no NaN among them."""
        weights = {f"values of {name}": p for p, name in self.names.items() if p.requires_grad}
        for optimizer in sorted(self.unkept, key=lambda x: sum(map(torch.numel, parameters_of(x)))):
            for p in parameters_of(optimizer):
                name = f"values of weight {len(weights)}, which an unkept optimizer trains"
                weights |= {} if p in self.names else {name: p}
        own = {name: few_values(p) for name, p in weights.items()} | self.gradients
        # As arrays: a pickled view of a tensor would carry the whole weight with it.
        ranks = gather({name: x.float().cpu().numpy() for name, x in own.items()})
        for name, x in ranks[0].items():
            if name in weights and np.isnan(x).any():
                raise UserError(
                    f"the {name} are NaN. Step only when the gradient's norm is finite, as "
                    "train_sft.py does, or lower --learning_rate."
                )
            # Not bit for bit: different machines may round the gradient's norm differently.
            copies = [rank.get(name, x) for rank in ranks[1:]]
            if not all(np.allclose(x, y, rtol=1e-5, atol=1e-8, equal_nan=True) for y in copies):
                raise UserError(
                    f"the ranks hold different {name}, so DDP has not averaged its gradients. "
                    "Wrap every trained model in DistributedDataParallel, call the wrapper and not "
                    "the model inside, and let it sync in an update's last backward pass."
                )
        self.gradients = {}
