"""Trials at load time that decide which short cuts are exact for a model. No flag can tell."""

import torch
from torch import Tensor, nn

from rlhf import attention
from rlhf.batch import Example, Sequence, collate
from rlhf.logprobs import Transform
from rlhf.lora import LoRA
from rlhf.messages import first_line
from rlhf.model import Policy, Trunk


def relative_error(got: Tensor, want: Tensor) -> float:
    return ((got - want).float().norm() / want.float().norm()).item()


@torch.no_grad()
def is_causal(policy: Policy) -> bool:
    """Whether a token's output ignores what follows it. Padding on the right depends on this."""
    ids = torch.tensor([[1, 2], [1, 0]], device=policy.device)
    with policy.autocast():
        logits = policy.net(input_ids=ids, use_cache=False).logits
    return relative_error(logits[0, 0], logits[1, 0]) < 1e-3


@torch.no_grad()
def find_transform(policy: Policy) -> Transform | None:
    """What the model does to its head's output, or None if the fused operation cannot do it.

    The head's output is replaced by a known ramp, which shows a scale or a cap at any precision.
    """
    net, head = policy.net, policy.net.get_output_embeddings()
    if type(head) not in (nn.Linear, LoRA) or net.base_model is net:
        return None
    ramp = torch.linspace(-200, 200, policy.vocab_size, device=policy.device)
    ramp[0] = 2**-12  # small enough to pass any cap untouched
    seen = []

    def replace(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen.append(inputs[0])
        return ramp.expand(output.shape).clone()

    inputs = {"input_ids": torch.arange(2, device=policy.device)[None], "use_cache": False}
    with policy.autocast(), head.register_forward_hook(replace):
        logits = net(**inputs).logits[0, -1].float()
        hidden = net.base_model(**inputs).last_hidden_state
    if len(seen) != 1 or seen[0].shape != hidden.shape or logits.shape != ramp.shape:
        return None
    softcap = getattr(net.config.get_text_config(), "final_logit_softcapping", None) or 0.0
    scale = float(f"{logits[0] / ramp[0]:.6g}")
    transform = Transform(scale, softcap)
    same = torch.allclose(transform(ramp), logits, rtol=1e-4, atol=1e-4)
    return transform if same and relative_error(seen[0], hidden) < 1e-3 else None


def pack_if_exact(model: Trunk, max_length: int) -> str | None:
    """Switch `model` to packed rows, or leave it padded and return the reason."""
    stock = model.net.config._attn_implementation
    reason = why_not_packed(model, max_length)
    model.packed = reason is None
    if model.net.config._attn_implementation != stock and not model.packed:
        model.net.set_attn_implementation(stock)
    return reason


@torch.no_grad()
def why_not_packed(model: Trunk, max_length: int) -> str | None:
    config = model.net.config.get_text_config()
    for name in ("sliding_window", "attention_chunk_size"):
        if 0 < (getattr(config, name, None) or 0) < max_length:
            return f"its {name} is shorter than --max_length"
    if not model.net.is_backend_compatible() or config._attn_implementation != "sdpa":
        return "its attention cannot be replaced"

    def run(neighbour: list[int], packed: bool) -> Tensor:
        pair = [Sequence.join([2, 0, 1], answer) for answer in ([1, 2, 0], [0, 2, 1, 1])]
        examples = [Example([Sequence.join(neighbour, [])]), Example(pair)]
        with model.autocast():
            return model.hidden(collate(examples, model.device, packed=packed))

    padded = run([0, 1, 2, 1], packed=False)
    try:
        model.net.set_attn_implementation(attention.register())
        packed, other = run([0, 1, 2, 1], packed=True), run([2, 2, 0, 0], packed=True)
    except (NotImplementedError, RuntimeError, TypeError, ValueError, IndexError) as error:
        return first_line(error)
    # Rounding hides a small leak from the first test, but cannot hide it from the second.
    exact = relative_error(packed, padded) < (1e-4 if model.dtype.itemsize >= 4 else 5e-2)
    return (
        None if exact and relative_error(packed, other) < 1e-4 else "packed rows change its output"
    )
