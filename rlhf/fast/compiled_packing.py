"""Packed attention as a custom operation, which `torch.compile` does not look into.

So how a row is divided into sequences never causes another compilation.
"""

import functools
import struct
from typing import Any

import torch
from torch import Tensor

from rlhf.attention import Packing
from rlhf.fast.gpu_packing import packing_for


class CompiledPacking:
    """Stands in for a `Packing`. A block that is given one runs compiled."""

    def __init__(self, spans: list[tuple[int, int]], device: torch.device) -> None:
        self.spans = torch.tensor(spans).flatten()  # on the host, so reading it waits for nothing
        self.tokens = sum(own for _, own in spans)

    def attend(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0
    ) -> Tensor:
        return attention(q, k, v, self.spans, scale, window)


@functools.lru_cache(maxsize=1)  # all layers use one layout, forward and backward
def packing_of(spans: bytes, device: torch.device, inference: bool) -> Packing:
    """`inference` is part of the key, as tensors made in that mode cannot serve in backward."""
    return packing_for(list(struct.iter_unpack("2q", spans)), device)


def attend(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, window: int) -> Tensor:
    packing = packing_of(spans.numpy().tobytes(), q.device, torch.is_inference_mode_enabled())
    return packing.attend(None, q, k, v, scale, window).contiguous()


def attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, window: int
) -> list[Tensor]:
    """Attention is computed again, which lets autograd find the gradient of whichever form runs."""
    # Inside an operation, torch has switched autograd off at a level below `enable_grad`.
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)
    with autograd, torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        grads = torch.autograd.grad(attend(q, k, v, spans, scale, window), (q, k, v), grad)
    return [x.contiguous() for x in grads]


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*tensors)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward(grad, *ctx.saved_tensors, ctx.scale, ctx.window), None, None, None


attention = torch.library.custom_op("rlhf::attention", attend, mutates_args=())
attention_backward = torch.library.custom_op(
    "rlhf::attention_backward", attend_backward, mutates_args=()
)
# The compiler needs only the shapes of their results.
attention.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
attention_backward.register_fake(lambda _, *inputs: [x.new_empty(x.shape) for x in inputs[:3]])
attention.register_autograd(backward, setup_context=save_inputs)
