"""AdamW with its schedule, clipping, and a guard against steps that are not finite."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.flags.groups import OptimizerFlags, world_size
from rlhf.messages import UserError, notice

MAX_BAD_STEPS = 10  # in a row


def lr_factor(args: OptimizerFlags, step: int, total_steps: int) -> float:
    """As in transformers: step 1 has no steps behind it, so a warm-up starts from 0."""
    done = step - 1
    if done < args.warmup_steps:
        return done / args.warmup_steps
    progress = (done - args.warmup_steps) / max(total_steps - args.warmup_steps, 1)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return factors.get(args.lr_scheduler_type, 1.0)


class Optimizer:
    def __init__(self, model: nn.Module, args: OptimizerFlags) -> None:
        self.args = args
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise UserError("no weight is left to train. Raise --num_layers_unfrozen.")
        matrices = [p for p in self.parameters.values() if p.ndim > 1]
        vectors = [p for p in self.parameters.values() if p.ndim <= 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": args.weight_decay},
            {"params": vectors},
        ]
        groups = [group for group in groups if group["params"]]
        options: dict[str, Any] = {
            "betas": (args.adam_beta1, args.adam_beta2),
            "weight_decay": 0.0,
            "fused": True,
        }
        self.adamw: Any
        if args.shard_optimizer and world_size() > 1:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self.adamw = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, **options)
        else:
            self.adamw = torch.optim.AdamW(groups, **options)
        self.local = getattr(self.adamw, "optim", self.adamw)  # the part that this rank holds
        self.lr, self.grad_norm = args.learning_rate, 0.0
        self.skipped = self.bad_in_a_row = 0

    def clip_grad_norm(self) -> float:
        """Returns the norm before clipping. AdamW does the division, which saves a pass."""
        grads = [p.grad for p in self.parameters.values() if p.grad is not None]
        if grads[0].is_cpu:  # there a dot product is twice as fast as a norm
            norm = torch.stack([g.flatten() @ g.flatten() for g in grads]).sum().sqrt()
        else:
            norm = nn.utils.get_total_norm(grads)
        limit = self.args.max_grad_norm
        self.grad_norm = norm.item()
        self.local.grad_scale = (norm + 1e-6) / limit if 0 < limit < self.grad_norm else None
        return self.grad_norm

    def step_if_finite(self, loss: float) -> None:
        """Update and clear the gradients. Every rank sees the same numbers, so all skip alike."""
        if math.isfinite(loss) and math.isfinite(self.grad_norm):
            for group in self.adamw.param_groups:
                group["lr"] = self.lr
            self.adamw.step()
            self.zero_grad()
            self.bad_in_a_row = 0
            return
        self.skip()
        self.bad_in_a_row += 1
        notice(f"skipped an update with loss {loss:.4g} and gradient norm {self.grad_norm:.4g}")
        if self.bad_in_a_row >= MAX_BAD_STEPS:
            raise UserError(
                f"{MAX_BAD_STEPS} updates in a row were not finite. "
                "Lower --learning_rate, or try --torch_dtype float32."
            )

    def skip(self) -> None:
        """Drop this update's gradients, and count it."""
        self.skipped += 1
        self.zero_grad()

    def zero_grad(self) -> None:
        # Under DDP the gradients are views of its buckets; new ones would double their memory.
        self.adamw.zero_grad(set_to_none=world_size() == 1)

    def state(self) -> dict[str, Tensor]:
        """This rank's state, keyed by parameter name so that any number of ranks can load it."""
        return {
            f"{name}:{key}": value.contiguous()
            for name, parameter in self.parameters.items()
            for key, value in self.local.state.get(parameter, {}).items()
        }

    def load_state(self, file: Any) -> None:
        """Take from an open safetensors file whatever belongs to this rank."""
        own = {p for group in self.local.param_groups for p in group["params"]}
        for entry in file.keys():  # noqa: SIM118 (not a dict)
            name, key = entry.rsplit(":", 1)
            if (parameter := self.parameters[name]) in own:
                self.local.state[parameter][key] = file.get_tensor(entry).to(
                    parameter.device, copy=True
                )
