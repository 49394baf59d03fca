"""--compile: each block of a packed model as one graph, for batches of any length.

All blocks share their graphs, in which attention is the custom operation of `compiled_packing.py`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.fast.compiled_packing import CompiledPacking
from rlhf.logprobs import compute_dtype
from rlhf.lora import is_linear

# Round where eager PyTorch does, so that the policy, its reference and its sampler still agree.
OPTIONS: dict[str, Any] = {"options": {"emulate_precision_casts": True}}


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
