"""From flags to a `Policy`, and the heads saved beside it."""

from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from rlhf.fast import probes
from rlhf.fast.layers import replace_slow_layers
from rlhf.fast.scheduler import cached_decode
from rlhf.flags.groups import ModelFlags, TuningFlags
from rlhf.heads import ILQLHeads
from rlhf.messages import UserError, notice
from rlhf.model import Policy
from rlhf.pretrained import adapters, load
from rlhf.pretrained.files import HEADS
from rlhf.pretrained.save import stop_as_adapter_does, stop_at
from rlhf.pretrained.source import Source


def load_policy(
    args: ModelFlags,
    tokenizer: Any,
    *,
    lora_dropout: bool = True,
    keep_adapter: bool = False,
) -> Policy:
    """With training flags, ready to train; with bare `ModelFlags`, frozen for sampling.

    It seeds torch's generator with `args.seed`, so that adapters, and heads made after this call,
    start alike on every rank and after a resume.

    A frozen policy in fp32 has its adapter merged, unless `keep_adapter`. In 16 bits merging would
    round part of the adapter away, so there it always stays separate.
    """
    source, device = Source.of(args), load.choose_device(args)
    dtype = load.choose_dtype(args, device)
    if dtype == torch.bfloat16 and not load.bf16_is_fast(device):
        notice(f"bfloat16 may be many times as slow on this {device.type}. Try --torch_dtype auto.")
    loaded, grown = load.load_net(args, source, tokenizer)
    net = loaded.net
    if net.get_output_embeddings() is None:
        raise UserError(f"{source.name} is not supported. Give a causal language model.")
    stop_as_adapter_does(net, source)
    if isinstance(args, TuningFlags):
        load.choose_trained(loaded, args, source, grown)
    else:
        merges = dtype == torch.float32 and not (keep_adapter or load.is_quantized(net))
        if source.adapter and merges:
            adapters.merge_adapter(loaded)
        net.requires_grad_(False)
    if not lora_dropout:
        adapters.set_lora_dropout(net, 0.0)

    policy = Policy(net, dtype, fused=not isinstance(args, TuningFlags) or args.fused_logprobs)
    policy.loaded = loaded
    load.place(policy, device)
    policy.transform = probes.find_transform(policy)
    if wider := load.flags_if_inexact(policy, args, tokenizer):
        del policy, net, loaded
        return load_policy(wider, tokenizer, lora_dropout=lora_dropout, keep_adapter=keep_adapter)
    replace_slow_layers(policy)
    if not probes.is_causal(policy):
        raise UserError(
            f"{source.name} lets a token see later ones, as an encoder does. Give a causal "
            "language model or, if it is one, try a newer transformers."
        )
    policy.fast_decode = cached_decode
    if isinstance(args, TuningFlags):
        if policy.transform is None:
            notice("using the model's own logits: the fused operation cannot reproduce its head")
        load.pack(policy, args.compile)
    else:
        probes.pack_if_exact(policy)
    return policy


def load_frozen(args: ModelFlags, name: str, like: Policy) -> Policy:
    """Another model, such as a teacher, that scores the same batches as the policy `like`."""
    frozen = load_policy(
        *load.second_model(args, name, like, ModelFlags), lora_dropout=False, keep_adapter=True
    )
    if frozen.vocab_size < like.vocab_size:
        raise UserError(
            f"{name} has {frozen.vocab_size} tokens and the policy {like.vocab_size}. Give a model "
            "with all of them, or a template that adds none."
        )
    return frozen


def add_heads(policy: Policy, heads: nn.Module, args: ModelFlags) -> None:
    """Put heads on the policy, with the weights saved beside the model if they are of this kind."""
    if path := Source.of(args).file(HEADS):
        stored = load_file(path)
        if {k: x.shape for k, x in stored.items()} == {
            k: x.shape for k, x in heads.state_dict().items()
        }:
            heads.load_state_dict(stored)
        elif args.max_steps == 0:
            raise UserError(
                f"the heads in {path} are of another kind, so random ones would be evaluated. "
                "Use the script that trained them."
            )
        else:
            notice(f"the heads in {path} are of another kind, so new ones start here")
    policy.heads = heads.to(policy.device)


def read_ilql_heads(net: Any, args: ModelFlags, required: bool) -> ILQLHeads | None:
    source = Source.of(args)
    if not (saved := source.ilql_flags()):
        if required:
            raise UserError(
                f"{args.model_name_or_path} has no ILQL heads to steer with. "
                "Give a result of train_ilql.py, or drop --decode_beta."
            )
        return None
    head = net.get_output_embeddings()
    vocab_size, hidden_size = head.weight.shape
    with torch.device("meta"):
        heads = ILQLHeads(
            hidden_size,
            vocab_size,
            saved["two_qs"],
            width=saved["head_width"],
            lm_head=head if saved["shared_q_head"] else None,
            dueling=saved.get("dueling", False),
            entropy_scaling=saved["entropy_scaling"],
        )
    heads.load_state_dict(load_file(source.file(HEADS) or ""), assign=True)
    heads.q = nn.ModuleList()  # steering reads only the targets
    return heads.requires_grad_(False)


def load_ilql_heads(policy: Policy, args: ModelFlags, required: bool) -> ILQLHeads | None:
    """For sampling: the saved V and target heads, if the model has them."""
    if heads := read_ilql_heads(policy.net, args, required):
        for weight in heads.parameters():  # not the buffers, which a shared head needs in fp32
            weight.data = weight.data.to(policy.dtype)
        policy.heads = heads.to(policy.device)
    return heads


def load_steering(model: Any, path: str, beta: float) -> Callable[[Tensor, Tensor], Tensor]:
    """A logits processor for transformers' `generate`, which steers with the ILQL heads in `path`.

    It puts a hook on the model's head, to see the hidden states.
    """
    heads: Any = read_ilql_heads(model, ModelFlags(model_name_or_path=str(path)), required=True)
    seen: dict[str, Tensor] = {}
    lm_head = model.get_output_embeddings()
    hook = lm_head.register_forward_pre_hook(lambda _, inputs: seen.update(hidden=inputs[0]))
    with torch.no_grad():
        output = model(torch.tensor([[1, 2]], device=model.device), output_hidden_states=True)
    if not torch.equal(seen["hidden"], output.hidden_states[-1]):
        hook.remove()
        raise UserError("this model changes its hidden states before its head. Use sample.py.")

    def steer(input_ids: Tensor, scores: Tensor) -> Tensor:
        hidden = seen["hidden"][:, -1].float()
        return heads.to(hidden.device).steer(scores, hidden, beta)

    return steer


def refuse_unlearnable(policy: Policy, tokenizer: Any, trained: list[int]) -> None:
    """Unseen tokens have nearly the same `lm_head` rows, so a frozen head cannot emit one.

    Looks at the end tokens and added tokens among those `trained`. A run on the model's own samples
    trains no given token, and needs only one end token that works.
    """
    head, ends = policy.net.get_output_embeddings(), stop_at(policy.net, [])
    if any(p.requires_grad for p in head.parameters()):
        return
    ids = sorted({*ends, *tokenizer.added_tokens_decoder} & set(trained or ends))
    if not ids:
        return
    rows = head.weight[ids].float()
    distances = torch.cat([torch.cdist(rows, part.float()) for part in head.weight.split(4096)], 1)
    twins = (distances < 0.1 * distances.median(1, keepdim=True).values).sum(1).tolist()
    stuck = [i for i, count in zip(ids, twins, strict=True) if count > 1]
    if stuck and (trained or stuck == ids):
        name = next(name for name, module in policy.net.named_modules() if module is head)
        tokens = ", ".join(tokenizer.convert_ids_to_tokens(stuck[:5]))
        raise UserError(
            f"the head is frozen and cannot tell {tokens} from other untrained tokens, so the "
            f"model would never {'stop' if set(ends) & set(stuck) else 'learn them'}. Under LoRA, "
            f"add --modules_to_save {name}. Or teach them first, by SFT of every weight."
        )
