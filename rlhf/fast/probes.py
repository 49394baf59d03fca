"""The fused operation and packing, each switched on once small trials show it exact for a model."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from rlhf.attention import Packing, packed_inputs
from rlhf.batch import Example, Sequence, collate
from rlhf.compat.internals import attention_of
from rlhf.fast.balancing import balanced_split
from rlhf.fast.gpu_packing import packing_for
from rlhf.fast.long_rows import outputs_one_by_one
from rlhf.logprobs import Transform, compute_dtype
from rlhf.lora import LoRA
from rlhf.messages import first_line
from rlhf.model import Backbone, Policy, backbone_of

PASSAGE = (
    "The ferry left the harbour at seven, and by noon the islands had sunk below the horizon. "
    "Most of the passengers slept on deck, though a few played cards or read the papers. "
    "When the wind rose, the captain asked them to go inside, where tea and soup were served. "
    "They reached the mainland two hours late, and the last train had already gone."
)


def relative_error(got: Tensor, want: Tensor) -> float:
    return ((got - want).float().norm() / want.float().norm()).item()


def ordinary_tokens(model: Backbone) -> range:
    """Three ids. The first ids are often special tokens, on which rounding errors grow tenfold."""
    first = model.net.config.get_text_config().vocab_size // 8
    return range(first, first + 3)


@torch.no_grad()
def overflows(model: Backbone) -> bool:
    """Whether a policy's log-probs, or a classifier's logits, are NaN on a few tokens."""
    output = model(model.collate([Example([Sequence.join([1, 2], [0])])]))
    return bool(getattr(output, "logp", output).isnan().any())


class InFloat32(TorchFunctionMode):
    """Widens each operation's inputs as it runs, so that no second copy of a model is needed."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widened(x: Tensor) -> Tensor:
            return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x

        args, kwargs = tree_map_only(Tensor, widened, (args, kwargs or {}))
        return function(*args, **kwargs)


@torch.no_grad()
def rounding_error(policy: Policy, tokenizer: Any) -> float:
    """The rms distance between a passage's log-probs in the policy's type and in fp32."""
    positions = getattr(policy.net.config.get_text_config(), "max_position_embeddings", 0)
    ids = tokenizer.encode(PASSAGE)[: min(positions, 64) if positions > 0 else 64]
    batch = policy.collate([Example([Sequence.join(ids[:1], ids[1:])])])
    dtype, rounded = policy.dtype, policy(batch).logp
    try:
        policy.dtype = torch.float32
        with InFloat32():
            return (rounded - policy(batch).logp).square().mean().sqrt().item()
    finally:
        policy.dtype = dtype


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
    if type(head) not in (nn.Linear, LoRA) or backbone_of(net) is net:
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
        hidden = policy.last_states(inputs)[0]
    if len(seen) != 1 or seen[0].shape != hidden.shape or logits.shape != ramp.shape:
        return None
    softcap = getattr(net.config.get_text_config(), "final_logit_softcapping", None) or 0.0
    scale = float(f"{logits[0] / ramp[0]:.6g}")
    transform = Transform(scale, softcap)
    same = torch.allclose(transform(ramp), logits, rtol=1e-4, atol=1e-4)
    return transform if same and relative_error(seen[0], hidden) < 1e-3 else None


def attention_window(model: Backbone) -> float:
    """The length up to which our attention is the model's. Ours is neither chunked nor sparse."""
    config = model.net.config.get_text_config()
    names = ["attention_chunk_size", "index_topk"]
    if getattr(config, "sliding_window", None) and not (model.packed and passes_windows(model)):
        names.append("sliding_window")
    return min(
        size if (size := getattr(config, name, None) or 0) > 0 else math.inf for name in names
    )


@torch.no_grad()
def passes_windows(model: Backbone) -> bool:
    """Whether each layer gives our attention the window in the config. Some use only a mask."""
    config, seen = model.net.config.get_text_config(), []

    class Spy(Packing):
        def attend(self, *inputs: Any) -> Tensor:  # type: ignore[override]
            seen.append(inputs[-1])
            return super().attend(*inputs)

    ids = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with model.autocast():
        model.last_states(packed_inputs(ids, ids, Spy([(0, 1)], model.device)))
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(seen)
    windows = {"sliding_attention": config.sliding_window, "full_attention": 0}
    return seen == list(map(windows.get, kinds))


def batch_limit(model: Backbone) -> float:
    """The length beyond which a model treats tokens by the width of their batch."""
    config = model.net.config.get_text_config()
    if getattr(config, "attn_temperature_tuning", False):  # scales queries by their column
        return config.floor_scale - 1
    if size := getattr(config, "keep_window_size", None):  # keeps the top keys, with ties by width
        return size
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]  # by layer type
    longrope = [kind for kind in kinds if kind.get("rope_type") == "longrope"]
    return min((kind["original_max_position_embeddings"] for kind in longrope), default=math.inf)


def register_attention() -> str:
    """Offer transformers an attention that is its own sdpa, unless a call brings a `packing`.

    That is a `Packing` in training, or in decoding a cache with the same `attend` method.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    sdpa = AttentionInterface()["sdpa"]

    def attention(
        layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        if (packing := kwargs.get("packing")) is None:
            return sdpa(layer, q, k, v, mask, *args, **kwargs)
        for feature in ("softcap", "s_aux", "position_bias", "indices"):
            if kwargs.get(feature) is not None:
                raise NotImplementedError(f"its attention uses {feature}")
        if mask is not None and mask.numel() > 1:  # not the placeholder that came with `packing`
            raise NotImplementedError("its attention makes a mask of its own")
        scale, shape = kwargs.get("scaling") or q.shape[-1] ** -0.5, (q.shape[0], q.shape[2])
        # [B, heads, L, D] → [B·L, heads, D]. Rotary embeddings leave q and k in fp32.
        q, k, v = (x.to(compute_dtype(v)).transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        window = kwargs.get("sliding_window") or 0
        return packing.attend(layer, q, k, v, scale, window).unflatten(0, shape), None

    AttentionInterface.register("packed", attention)
    AttentionMaskInterface.register("packed", AttentionMaskInterface()["sdpa"])
    return "packed"


def pack_if_exact(model: Backbone) -> str | None:
    """Switch `model` to packed rows, or leave it padded and return the reason."""
    stock = attention_of(model.net.config)
    model.packing = packing_for
    model.packed, model.window = True, math.inf  # for the trial
    reason = why_not_packed(model)
    model.packed, model.split = reason is None, balanced_split
    model.window = min(attention_window(model), limit := batch_limit(model))
    if limit < math.inf:
        model.outputs_at = partial(outputs_one_by_one, limit)
    if attention_of(model.net.config) != stock and not model.packed:
        model.net.set_attn_implementation(stock)
    return reason


@torch.no_grad()
def why_not_packed(model: Backbone) -> str | None:
    config = model.net.config.get_text_config()
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention scale depends on a token's place in the batch"
    if not model.net.is_backend_compatible() or attention_of(config) != "sdpa":
        return "its attention cannot be replaced"

    a, b, c = ordinary_tokens(model)

    def run(neighbour: list[int], packed: bool) -> Tensor:
        pair = [Sequence.join([c, a, b], answer) for answer in ([b, c, a], [a, c, b, b])]
        examples = [Example([Sequence.join(neighbour, [])]), Example(pair)]
        return model.hidden(collate(examples, model.device, packed=packed))

    padded = run([a, b, c, b], packed=False)
    try:
        model.net.set_attn_implementation(register_attention())
        packed, other = run([a, b, c, b], packed=True), run([c, c, a, a], packed=True)
    except (NotImplementedError, RuntimeError, TypeError, ValueError, IndexError) as error:
        return first_line(error)
    # Rounding can hide a small leak between sequences, so also try another neighbour.
    exact = relative_error(packed, padded) < (1e-4 if model.dtype.itemsize >= 4 else 5e-2)
    return (
        None if exact and relative_error(packed, other) < 1e-4 else "packed rows change its output"
    )
