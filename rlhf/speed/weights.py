"""Linear layers as decoding wants them: cast once and not for every token, with LoRA merged."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.logprobs import center_of, rounded
from rlhf.lora import LoRA, is_transposed
from rlhf.model import Policy

FEW_TOKENS = 64


def linear(weight: Tensor, bias: Tensor | None, center: Tensor | None, x: Tensor) -> Tensor:
    """`center` was taken out of the weight, as `logprobs.center_of` explains."""
    if weight.ndim == 3 and (tokens := x.numel() // x.shape[-1]) <= FEW_TOKENS:
        # A CPU repacks the right side of a product, so we put the small matrix there.
        y = torch.bmm(weight, x.reshape(tokens, -1).T.expand(len(weight), -1, -1))
        y = y.permute(2, 0, 1).contiguous().view(*x.shape[:-1], -1)
        return y if bias is None else y.add_(bias)
    y = F.linear(x, weight.flatten(0, -2), bias)
    return y if center is None else y + (x * center).sum(-1, keepdim=True)


def plain_layers(module: nn.Module) -> Iterator[Any]:
    """Linear layers, adapted or not, that are not quantized and have no forward of their own."""
    base = module.base if isinstance(module, LoRA) else module
    if (type(base) is nn.Linear or is_transposed(base)) and "forward" not in vars(module):
        yield module
    else:
        for child in module.children():
            yield from plain_layers(child)


def room_for_copies(layers: list[Any], policy: Policy) -> bool:
    """On a GPU, only if they leave as much again for the KV cache."""
    if policy.device.type != "cuda":
        return True
    copied = [x for x in layers if isinstance(x, LoRA) or x.weight.dtype != policy.dtype]
    needed = sum(getattr(x, "base", x).weight.numel() for x in copied) * policy.dtype.itemsize
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return 2 * needed < torch.cuda.mem_get_info()[0] + cached


@contextmanager
def decoding_weights(policy: Policy) -> Iterator[None]:
    """Autocast, with each layer's forward replaced. The parameters themselves stay as they are."""
    head, dtype = policy.net.get_output_embeddings(), policy.dtype
    read = nn.ModuleList([policy.net, *getattr(policy.heads, "read_in_decoding", ())])
    layers = list(dict.fromkeys(plain_layers(read)))
    if not room_for_copies(layers, policy):
        layers = list(plain_layers(head))
    try:
        for layer in layers:
            base = getattr(layer, "base", layer)
            weight = base.weight if layer is base else layer.merged_weight()
            center = center_of(weight, dtype) if layer is head else None
            weight = rounded(weight, center, dtype)
            weight = weight.T if is_transposed(base) else weight
            if weight.is_cpu and dtype == torch.float32:
                # A block for each thread: one token's product would otherwise use only one.
                weight = weight.unflatten(0, (math.gcd(len(weight), torch.get_num_threads()), -1))
            bias = None if base.bias is None else base.bias.to(dtype)
            layer.forward = functools.partial(linear, weight, bias, center)
        with policy.autocast():
            yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
