"""The fused operation for a loss in which every token counts alike, such as SFT's.

The gradient of such a loss is that of Σ log p, times one number. So forward can take it at once, a
slice of the tokens at a time, while their tiles still exist. That is three matrix products where
`fused_logprobs` needs four.
"""

from typing import Any

import torch
from torch import Tensor

from rlhf.logprobs import LogitStats, Tiling, Transform, choose_tiling, fused_logprobs, slices


def uniform_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: Transform = Transform(),
    entropy: bool = False,
    tiling: Tiling | None = None,
) -> LogitStats:
    """`fused_logprobs`, but faster for a uniform loss. For any other it is right, and slower."""
    tiling = tiling or choose_tiling(hidden.device)
    trains = any(x is not None and x.requires_grad for x in (hidden, weight, bias))
    if (
        entropy
        or tiling.keeps(len(hidden), len(weight))
        or not (trains and torch.is_grad_enabled())
    ):
        return fused_logprobs(hidden, weight, bias, targets, transform, entropy, tiling)
    if torch.is_autocast_enabled(hidden.device.type):  # here, as backward runs without autocast
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    tiling = tiling._replace(keep=tiling.rows * len(weight))
    picked, logsumexp = Uniform.apply(hidden, weight, bias, targets, transform, tiling)
    return LogitStats(picked, logsumexp, None)


class Uniform(torch.autograd.Function):
    """(hidden, weight, bias) → [2, N]: the picked logit and logsumexp."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.transform, ctx.tiling = inputs
        ctx.save_for_backward(*tensors)
        ones = torch.ones_like(tensors[3], dtype=torch.float32)
        stats, ctx.ready = in_slices(ctx, tensors, torch.stack([ones, -ones]))
        return stats

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        upstream, scale = grads[0], grads[0][0, 0]
        ready, ctx.ready = ctx.ready, None  # it is scaled in place, so it serves one backward
        if ready and ((upstream[0] == scale) & (upstream[1] == -scale)).all():
            found = {i: grad.mul_(scale) for i, grad in ready.items()}
        else:
            _, found = in_slices(ctx, ctx.saved_tensors, upstream)
        return tuple(found.get(i) for i in range(len(ctx.needs_input_grad)))


@torch.enable_grad()
def in_slices(ctx: Any, tensors: Any, upstream: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
    """Forward and backward of each slice in turn. Returns the outputs, and gradients by input."""
    trained = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
    leaves = [x.detach().requires_grad_() if i in trained else x for i, x in enumerate(tensors)]
    hidden, weight, bias, targets = leaves
    outputs = []
    for rows in slices(len(hidden), ctx.tiling.rows):
        inputs = (hidden[rows], weight, bias, targets[rows], ctx.transform)
        stats = torch.stack(fused_logprobs(*inputs, tiling=ctx.tiling)[:2])
        outputs.append(stats.detach())
        stats.backward(upstream[:, rows].to(stats.dtype), inputs=[leaves[i] for i in trained])
    return torch.cat(outputs, dim=1), {i: leaves[i].grad for i in trained}
