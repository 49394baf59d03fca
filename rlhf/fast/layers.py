"""Faster and leaner forms of a few layers. Each computes what the layer that it replaces does."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.fast.memory import cache_bytes, free_bytes
from rlhf.logprobs import center_of, rounded
from rlhf.lora import LoRA, is_transposed
from rlhf.model import Backbone, Policy

FEW_TOKENS = 64
SIBLINGS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]  # layers with one input


class RMSNorm(nn.Module):
    """torch's own, which on CUDA is one kernel each way. It casts once for the layers after it."""

    def __init__(self, stock: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.variance_epsilon, self.dtype = stock.weight, stock.variance_epsilon, dtype

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            weight = self.weight.to(x.dtype)
            return F.rms_norm(x, weight.shape, weight, self.variance_epsilon).to(self.dtype)


def is_plain_rms_norm(layer: Any) -> bool:
    """Several formulas go by this name, so compare the layer's output with ours."""
    name = type(layer).__name__
    if not name.endswith("RMSNorm") or "Gated" in name or not hasattr(layer, "variance_epsilon"):
        return False
    if not isinstance(getattr(layer, "weight", None), nn.Parameter) or layer.weight.ndim != 1:
        return False  # a norm without weights may hold a placeholder of any size
    x = torch.linspace(-1, 2, len(layer.weight), device=layer.weight.device)[None]
    return torch.allclose(layer(x), RMSNorm(layer, torch.float32)(x), rtol=1e-5, atol=1e-7)


@torch.no_grad()
def replace_slow_layers(model: Backbone) -> None:
    for name, layer in list(model.net.named_modules()):
        if type(layer).__name__ == "NewGELUActivation":  # one pass in place of eight
            model.net.set_submodule(name, nn.GELU(approximate="tanh"))
        elif model.device.type in ("cpu", "cuda") and is_plain_rms_norm(layer):
            model.net.set_submodule(name, RMSNorm(layer, model.dtype).eval())


def for_few_tokens(weight: Tensor) -> Tensor:
    """The layout in which a CPU multiplies this weight fastest by a decode step's few tokens."""
    if weight.is_cpu and weight.dtype == torch.float32:
        # A block for each thread: one token's product would otherwise use only one.
        return weight.contiguous().unflatten(
            0, (math.gcd(len(weight), torch.get_num_threads()), -1)
        )
    if weight.is_cpu and weight.dtype == torch.bfloat16 and has_onednn_bf16():
        # oneDNN's own, into which it would otherwise copy the weight for every product.
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), FEW_TOKENS)
    return weight


def has_onednn_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def linear(weight: Tensor, bias: Tensor | None, center: Tensor | None, x: Tensor) -> Tensor:
    """`center` was taken out of the weight, as `logprobs.center_of` explains.

    The weight may be in one of the forms that `for_few_tokens` gives it.
    """
    if weight.ndim == 3 and (tokens := x.numel() // x.shape[-1]) <= FEW_TOKENS:
        # A CPU repacks the right side of a product, so we put the small matrix there.
        y = torch.bmm(weight, x.reshape(tokens, -1).T.expand(len(weight), -1, -1))
        y = y.permute(2, 0, 1).contiguous().view(*x.shape[:-1], -1)
        return y if bias is None else y.add_(bias)
    if weight.is_mkldnn:
        y = torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")
    else:
        y = F.linear(x, weight.flatten(0, -2), bias)
    return y if center is None else y + (x * center).sum(-1, keepdim=True)


def plain_layers(module: nn.Module) -> Iterator[list[Any]]:
    """Linear layers, adapted or not, that are not quantized and have no forward of their own.

    Adapted layers that read one input come together, and any other alone.
    """
    children = dict(module.named_children())
    for names in SIBLINGS:
        if all(isinstance(children.get(name), LoRA) and is_plain(children[name]) for name in names):
            yield [children.pop(name) for name in names]
    for child in children.values():
        yield from [[child]] if is_plain(child) else plain_layers(child)


def is_plain(layer: nn.Module) -> bool:
    base = layer.base if isinstance(layer, LoRA) else layer
    has_own_forward = "forward" in vars(layer) or "forward" in vars(base)
    return (type(base) is nn.Linear or is_transposed(base)) and not has_own_forward


def as_rows(layer: Any, weight: Tensor) -> Tensor:
    """[out, in], from the layout of this layer's own weight."""
    return weight.T if is_transposed(getattr(layer, "base", layer)) else weight


class FusedLoRA:
    """Adapted layers with one input, in two products for them all: [W; A]·x, and then B·(A·x).

    The two are rounded apart and then added, as in training, so the sampler stays close to it.
    """

    def __init__(self, layers: list[LoRA], dtype: torch.dtype) -> None:
        self.sizes, self.dtype = [x.lora_B.out_features for x in layers], dtype
        rows = [as_rows(x, x.weight) for x in layers] + [x.scale * x.lora_A.weight for x in layers]
        tall = torch.cat([weight.to(dtype) for weight in rows])
        up = torch.block_diag(*(x.lora_B.weight.to(dtype) for x in layers))
        self.parts = list(up.shape)  # of the first product: the layers' outputs, and the ranks
        self.tall, self.up, self.bias = for_few_tokens(tall), for_few_tokens(up), None
        if any(x.bias is not None for x in layers):
            self.bias = tall.new_zeros(len(tall))
            for layer, part in zip(layers, self.bias[: len(up)].split(self.sizes), strict=True):
                part += 0 if layer.bias is None else layer.bias
        self.input: Tensor | None = None
        self.unread: dict[int, Tensor] = {}  # the layers' outputs for that input

    def output_of(self, i: int, x: Tensor) -> Tensor:
        if x is not self.input or i not in self.unread:
            self.input = x
            base, down = linear(self.tall, self.bias, None, x.to(self.dtype)).split(self.parts, -1)
            y = linear(self.up, None, None, down).add_(base)
            self.unread = dict(enumerate(y.split_with_sizes(self.sizes, dim=-1)))
        output = self.unread.pop(i)
        if not self.unread:
            self.input = None  # or every layer would hold a whole prefill's
        return output


def fast_forward(layer: Any, dtype: torch.dtype, is_head: bool) -> Callable[[Tensor], Tensor]:
    """One product, with a weight that is cast once and has any LoRA merged."""
    weight = layer.merged_weight() if isinstance(layer, LoRA) else layer.weight
    center = center_of(weight, dtype) if is_head else None
    weight = as_rows(layer, rounded(weight, center, dtype))
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return functools.partial(linear, for_few_tokens(weight), bias, center)


def room_for_copies(layers: list[Any], policy: Policy, cached_tokens: int) -> bool:
    """Whether they fit beside the KV cache, with a fifth of the free memory left for the rest."""
    copied = [x for x in layers if isinstance(x, LoRA) or x.weight.dtype != policy.dtype]
    needed = sum(x.weight.numel() for x in copied) * policy.dtype.itemsize
    cache = cache_bytes(policy, cached_tokens)  # if unknown, it is taken to need as much again
    return needed + (needed if cache is None else cache) < 0.8 * free_bytes(policy.device)


@contextmanager
def decoding_weights(policy: Policy, cached_tokens: int = 0) -> Iterator[None]:
    """Autocast, with faster linear layers. Only their forwards are replaced, not the parameters.

    LoRA is merged in fp32. In 16 bits it is fused: merging would round a young adapter away.
    """
    dtype, merge = policy.dtype, policy.dtype.itemsize >= 4
    head: Any = policy.net.get_output_embeddings()
    head = head if merge else getattr(head, "base", head)  # it is centred, and so never fused
    read = nn.ModuleList([policy.net, *getattr(policy.heads, "read_in_decoding", ())])
    groups = [[head] if head in x[0].children() else x for x in plain_layers(read)]
    if not room_for_copies(list(chain(*groups)), policy, cached_tokens):
        groups = [group for group in groups if group == [head]]
    try:
        for group in groups:
            if isinstance(group[0], LoRA) and not merge:
                fused = FusedLoRA(group, dtype)
                for i, layer in enumerate(group):
                    layer.forward = functools.partial(fused.output_of, i)
            else:
                for layer in group:
                    layer.forward = fast_forward(layer, dtype, is_head=layer is head)
        with policy.autocast():
            yield
    finally:
        for layer in chain(*groups):
            vars(layer).pop("forward", None)
