"""--compile: each block of a packed model as one graph, for batches of any length.

All blocks share their graphs. Attention is a custom operation, which the compiler does not look
into, so how a row is divided into sequences never causes another compilation.
"""

import functools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.attention import Packing
from rlhf.fast.attention import packing_for
from rlhf.logprobs import compute_dtype
from rlhf.lora import is_linear

# Round where eager PyTorch does, so that the policy, its reference and its sampler still agree.
OPTIONS: dict[str, Any] = {"options": {"emulate_precision_casts": True}}


class CompiledPacking:
    """Stands in for a `Packing`. A block that is given one runs compiled."""

    def __init__(self, spans: list[tuple[int, int, int]], device: torch.device) -> None:
        self.spans = torch.tensor(spans).flatten()  # on the host, so reading it waits for nothing
        self.tokens = sum(own for _, _, own in spans)

    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return attention(q, k, v, self.spans, scale)


@functools.lru_cache(maxsize=1)  # all layers use one layout, forward and backward
def packing_of(spans: bytes, device: torch.device, inference: bool) -> Packing:
    """`inference` is part of the key, as tensors made in that mode cannot serve in backward."""
    return packing_for(list(struct.iter_unpack("3q", spans)), device)


def attend(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float) -> Tensor:
    packing = packing_of(spans.numpy().tobytes(), q.device, torch.is_inference_mode_enabled())
    return packing.attend(None, q, k, v, scale).contiguous()


def attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float
) -> list[Tensor]:
    """Attention is computed again, which lets autograd find the gradient of whichever form runs."""
    # Inside an operation, torch has switched autograd off at a level below `enable_grad`.
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)
    with autograd, torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        grads = torch.autograd.grad(attend(q, k, v, spans, scale), (q, k, v), grad)
    return [x.contiguous() for x in grads]


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward(grad, *ctx.saved_tensors, ctx.scale), None, None


attention = torch.library.custom_op("rlhf::attention", attend, mutates_args=())
attention_backward = torch.library.custom_op(
    "rlhf::attention_backward", attend_backward, mutates_args=()
)
# The compiler needs only the shapes of their results.
attention.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
attention_backward.register_fake(lambda _, *inputs: [x.new_empty(x.shape) for x in inputs[:3]])
attention.register_autograd(backward, setup_context=save_inputs)


def cast_together(tensors: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = tuple(torch.empty_like(x, dtype=dtype) for x in tensors)
    torch._foreach_copy_(copies, tensors)
    return copies


class Round(torch.autograd.Function):
    """Casts fp32 weights in one launch, and their gradients in another, and not in one for each."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        return cast_together(weights, dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *cast_together(grads, torch.float32)


@contextmanager
def rounded_weights(block: nn.Module) -> Iterator[None]:
    """The block's linear layers hold what autocast would make of their trained weights."""
    trained = [
        (layer, name, weight)
        for layer in block.modules()
        if is_linear(layer)
        for name, weight in layer.named_parameters(recurse=False)
        if weight.requires_grad and compute_dtype(weight) != weight.dtype
    ]
    try:
        if weights := [weight for _, _, weight in trained]:
            copies = Round.apply(compute_dtype(weights[0]), *weights)
            for (layer, name, _), copy in zip(trained, copies, strict=True):
                layer._parameters[name] = copy
        yield
    finally:
        for layer, name, weight in trained:
            layer._parameters[name] = weight


def run_block(block: nn.Module, compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Sampling, padded batches and the single token of an empty batch are not compiled."""
    packing = kwargs.get("packing")
    if not isinstance(packing, CompiledPacking) or packing.tokens == 1:
        return type(block).forward(block, *args, **kwargs)
    with rounded_weights(block):
        return compiled(block, *args, **kwargs)


def compile_blocks(blocks: nn.ModuleList) -> None:
    """Only each block's forward is replaced, so its weights keep their names."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    config.optimize_ddp = False  # which would cut a block where a bucket of gradients ends
    config.recompile_limit = 64  # a graph for each model, and each way in which a script runs it
    config.specialize_float = True  # a norm's ε and the attention's scale never change
    shapes.use_duck_shape = False  # or a first length that equals some width would be tied to it
    for block in blocks:
        compiled = torch.compile(type(block).forward, dynamic=True, **OPTIONS)
        block.forward = functools.partial(run_block, block, compiled)
