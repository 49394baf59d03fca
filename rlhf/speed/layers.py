"""Faster and leaner forms of a few layers. Each computes what the layer that it replaces does."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.model import Backbone


def normalized(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """RMSNorm's output, and 1 / RMS."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()
    return (x * scale).mul_(weight).to(dtype), scale


class RMSNorm(torch.autograd.Function):
    """Keeps only its input for backward, and casts once for the layers that read its output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        out, scale = normalized(x, weight, eps, dtype)
        ctx.save_for_backward(x, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        unit = x * scale
        product = grads[0] * unit
        along = (product @ weight)[..., None] / x.shape[-1]
        d_x = (grads[0] * weight).addcmul_(unit, along, value=-1).mul_(scale)
        d_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return d_x, d_weight, None, None


def rms_norm(layer: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    if x.is_cuda:  # there torch's own is one kernel each way, and keeps only its input too
        with torch.autocast("cuda", enabled=False):
            weight = layer.weight.to(x.dtype)
            return F.rms_norm(x, weight.shape, weight, layer.variance_epsilon).to(dtype)
    inputs = (x, layer.weight, layer.variance_epsilon, dtype)
    # In decoding, the call into autograd costs more than the arithmetic.
    return RMSNorm.apply(*inputs) if torch.is_grad_enabled() else normalized(*inputs)[0]


def is_plain_rms_norm(layer: Any) -> bool:
    """Several formulas go by this name, so compare the layer's output with ours."""
    name = type(layer).__name__
    if not name.endswith("RMSNorm") or "Gated" in name or not hasattr(layer, "variance_epsilon"):
        return False
    if not isinstance(getattr(layer, "weight", None), nn.Parameter) or layer.weight.ndim != 1:
        return False  # a norm without weights may hold a placeholder of any size
    x = torch.linspace(-1, 2, len(layer.weight), device=layer.weight.device)[None]
    return torch.allclose(layer(x), rms_norm(layer, torch.float32, x), rtol=1e-5, atol=1e-7)


def cast_input(dtype: torch.dtype, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(dtype)


@torch.no_grad()
def replace_slow_layers(model: Backbone) -> None:
    for name, layer in list(model.net.named_modules()):
        if type(layer).__name__ == "NewGELUActivation":  # one pass in place of eight
            model.net.set_submodule(name, nn.GELU(approximate="tanh"))
        elif model.device.type in ("cpu", "cuda") and is_plain_rms_norm(layer):
            layer.forward = functools.partial(rms_norm, layer, model.dtype)
        elif type(layer).__module__.startswith("bitsandbytes"):
            # Autocast does not reach these layers, which answer in the type that they are given.
            layer.register_forward_pre_hook(functools.partial(cast_input, model.dtype))
            layer.train()  # in eval() its CPU layers repack into a form with no backward


class Fork(torch.autograd.Function):
    """One weight as two, so that we add their gradients: autograd would make a third tensor."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        return weight.view_as(weight), weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        few_rows, whole = grads
        return whole.add_(few_rows)


def forward_with_fork(net: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For one call, the embedding and the head each read their own branch of the tied weight."""
    embedding, head = net.get_input_embeddings(), net.get_output_embeddings()
    weight = embedding.weight
    embedding._parameters["weight"], head._parameters["weight"] = Fork.apply(weight)
    embedding.sparse = True
    try:
        return forward(*args, **kwargs)
    finally:
        embedding._parameters["weight"] = head._parameters["weight"] = weight
        embedding.sparse = False


def add_embedding_rows_in_place(model: Backbone) -> None:
    """A tied embedding adds its few rows to the head's gradient, with no dense one of its own."""
    embedding, head = model.net.get_input_embeddings(), model.net.get_output_embeddings()
    tied = getattr(head, "weight", None) is embedding.weight
    if model.device.type == "cpu" and tied and embedding.weight.requires_grad:
        model.forward = functools.partial(forward_with_fork, model.net, model.forward)
