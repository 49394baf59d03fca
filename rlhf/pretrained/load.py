"""From flags to a `Policy` or `RewardModel` on its device, with the right weights trainable."""

import functools
import os
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlhf import probe
from rlhf.flags.groups import ADAPTER_SHAPE, ModelFlags, TuningFlags
from rlhf.heads import ILQLHeads
from rlhf.messages import UserError, notice
from rlhf.model import Policy, Trunk
from rlhf.pretrained import adapters
from rlhf.pretrained.source import Source, loading
from rlhf.reward import RewardModel

HEADS = "heads.safetensors"


def choose_device(args: ModelFlags) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    present["mps"] &= "WORLD_SIZE" not in os.environ  # gloo cannot reduce its tensors
    kind = next(k for k in present if present[k]) if args.device == "auto" else args.device
    if not present[kind]:
        raise UserError(f"--device {kind} is not available here. Use --device auto.")
    if kind != "cuda":
        return torch.device(kind)
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"there are more ranks than GPUs. Use --nproc_per_node {count}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_dtype(args: ModelFlags, device: torch.device) -> torch.dtype:
    if args.torch_dtype != "auto":
        return getattr(torch, args.torch_dtype)
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if fast else torch.float32


def read_net(
    args: ModelFlags, source: Source, classifier: bool, device: torch.device, **options: Any
) -> tuple[Any, list[str]]:
    """The base model in its stored type, and the names of the weights that its files lack."""
    import transformers as hf

    if args.load_in_8bit or args.load_in_4bit:
        options["device_map"] = {"": device}
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_8bit=args.load_in_8bit,
            load_in_4bit=args.load_in_4bit,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=choose_dtype(args, device),
            llm_int8_skip_modules=[
                "lm_head",
                "embed_out",
                "score",
                "classifier",
                "pre_classifier",
                "pooler",
            ],
        )
    auto = hf.AutoModelForSequenceClassification if classifier else hf.AutoModelForCausalLM
    torch.manual_seed(args.seed)  # new weights start alike on every rank, and after a resume
    with loading(f"the model {source.base}"):
        net, report = auto.from_pretrained(
            source.base, dtype="auto", output_loading_info=True, **source.options, **options
        )
    missing = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
    return (net if "device_map" in options else net.to(device)), sorted(missing)


def grow_vocabulary(net: Any, tokenizer: Any) -> list[str]:
    """Give the tokenizer's new tokens rows, at the mean of the others. Returns the modules grown."""
    size = len(net.get_input_embeddings().weight)
    if len(tokenizer) <= size:
        return []
    notice(f"the tokenizer has {len(tokenizer) - size} tokens that the model lacks, so it grows")
    net.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    grown = {net.get_input_embeddings(), net.get_output_embeddings()} - {None}
    for parameter in (p for module in grown for p in module.parameters()):
        parameter.data[size:] = parameter.data[:size].mean(0)
    return [name for name, module in net.named_modules() if module in grown]


def choose_trained(net: Any, args: TuningFlags, source: Source, new: list[str]) -> None:
    """`new` names the modules with fresh weights, which must train even under LoRA."""
    if args.use_peft and source.adapter:
        if ignored := sorted(args.given & set(ADAPTER_SHAPE)):
            notice(f"--{', --'.join(ignored)}: no effect, as {source.adapter} keeps its own")
        if frozen := [n for n in new if not next(net.get_submodule(n).parameters()).requires_grad]:
            raise UserError(
                f"{', '.join(frozen)} must train, but the adapter {source.adapter} leaves that "
                "frozen. Start from its merged model, or keep its template."
            )
    elif args.use_peft:
        adapters.attach(net, adapters.new_adapter_config(net, args, new))
    else:
        if source.adapter:
            adapters.merge_adapter(net.float())
        net.requires_grad_()
        if args.num_layers_unfrozen >= 0:
            blocks = adapters.blocks_of(net)
            blocks[: max(len(blocks) - args.num_layers_unfrozen, 0)].requires_grad_(False)
            for name, module in net.named_modules():
                if isinstance(module, nn.Embedding) and name not in new:
                    module.requires_grad_(False)
    if args.gradient_checkpointing:  # transformers' own does nothing in eval()
        for block in adapters.blocks_of(net):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def settle(model: Trunk) -> None:
    """Give each weight its type. Frozen matrices take the compute type, unless they get saved."""
    trains = any(parameter.requires_grad for parameter in model.net.parameters())
    exported = trains and not hasattr(model.net, "adapter_config")
    for parameter in model.net.parameters():
        if type(parameter) is nn.Parameter and parameter.is_floating_point():  # not quantized
            exact = exported or parameter.requires_grad or len(parameter.squeeze().shape) < 2
            # The copy also frees the weight from the file that it was mapped from.
            parameter.data = parameter.data.to(torch.float32 if exact else model.dtype, copy=True)
    for name, module in list(model.net.named_modules()):
        if type(module).__name__ == "NewGELUActivation":  # the same function, in one pass for eight
            model.net.set_submodule(name, nn.GELU(approximate="tanh"))
        if type(module).__module__.startswith("bitsandbytes"):
            module.train()  # in eval() its CPU layers repack themselves into a form with no backward


def add_embedding_rows_in_place(model: Trunk) -> None:
    """A tied embedding adds its few rows to the head's gradient, and needs no dense one of its own.

    Call this after DDP has wrapped the model, or DDP expects the sum to be sparse too.
    """
    embedding, head = model.net.get_input_embeddings(), model.net.get_output_embeddings()
    if model.device.type == "cpu" and getattr(head, "weight", None) is embedding.weight:
        embedding.sparse = True


def pack(model: Trunk, max_length: int | None) -> None:
    if reason := probe.pack_if_exact(model, max_length or 0):
        notice(f"{type(model.net).__name__} runs padded, not packed: {reason}")


def refuse_missing(net: Any, source: Source, missing: list[str], remedy: str) -> None:
    if source.adapter:
        missing = [name for name in missing if not net.get_parameter(name).requires_grad]
    if missing:
        raise UserError(f"{source.name} has no weights for {', '.join(missing[:4])}. {remedy}")


def load_policy(args: ModelFlags, tokenizer: Any, *, lora_dropout: bool = True) -> Policy:
    """With training flags, ready to train; with bare `ModelFlags`, frozen for sampling."""
    source, device = Source.of(args), choose_device(args)
    net, missing = read_net(args, source, False, device)
    grown = grow_vocabulary(net, tokenizer)
    if source.adapter:
        adapters.load_adapter(net, source)
    refuse_missing(net, source, missing, "Give a causal language model.")
    if net.get_output_embeddings() is None:
        raise UserError(f"{source.name} is not supported. Give a causal language model.")
    training = isinstance(args, TuningFlags)
    if isinstance(args, TuningFlags):
        choose_trained(net, args, source, grown)
    elif source.adapter and not (args.load_in_8bit or args.load_in_4bit):
        adapters.merge_adapter(net.float())
    if not training:
        net.requires_grad_(False)
    if not lora_dropout:
        adapters.drop_lora_dropout(net)

    policy = Policy(net, choose_dtype(args, device), getattr(args, "fused_logprobs", True))
    settle(policy)
    if not probe.is_causal(policy):
        raise UserError(
            f"{source.name} reads ahead, like an encoder. Give a causal language model."
        )
    policy.transform = probe.find_transform(policy)
    if training:
        if policy.transform is None:
            notice("using the model's own logits: the fused operation cannot reproduce its head")
        if getattr(net.config, "output_router_logits", False):
            notice("the router's auxiliary loss is not added")
        pack(policy, args.max_length)
    return policy


def add_heads(policy: Policy, heads: nn.Module, args: ModelFlags) -> None:
    """Put heads on the policy, with the weights saved beside the model if they are of this kind."""
    if path := Source.of(args).file(HEADS):
        stored = load_file(path)
        if {k: x.shape for k, x in stored.items()} == {
            k: x.shape for k, x in heads.state_dict().items()
        }:
            heads.load_state_dict(stored)
        else:
            notice(f"the heads in {path} are of another kind, so new ones start here")
    policy.heads = heads.to(policy.device)


def load_ilql_heads(policy: Policy, args: ModelFlags, required: bool) -> ILQLHeads | None:
    """For sampling: the saved V and target heads, if the model has them."""
    stored = load_file(path) if (path := Source.of(args).file(HEADS)) else {}
    if "v.out.weight" not in stored:
        if required:
            raise UserError(
                f"{args.model_name_or_path} has no ILQL heads to steer with. "
                "Give a result of train_ilql.py, or drop --decode_beta."
            )
        return None
    with torch.device("meta"):
        heads = ILQLHeads(policy.hidden_size, policy.vocab_size, "q.1.out.weight" in stored)
    heads.load_state_dict(stored, assign=True)
    heads.q = nn.ModuleList()  # steering reads only the targets
    policy.heads = heads.to(policy.device, policy.dtype)
    return heads


def new_reward_model(args: TuningFlags, tokenizer: Any, form: str) -> RewardModel:
    """Any causal or encoder model, with a head of one output, ready to train."""
    source, device = Source.of(args), choose_device(args)
    net, missing = read_net(args, source, True, device, num_labels=1, ignore_mismatched_sizes=True)
    grown = grow_vocabulary(net, tokenizer)
    head = [n for n, m in net.named_children() if m is not net.base_model and list(m.parameters())]
    head += {name.rpartition(".")[0] for name in missing if not name.startswith(tuple(head))}
    if source.adapter:
        adapters.load_adapter(net, source, also_train=head)
    choose_trained(net, args, source, grown + head)
    # Saved with the model, these make plain transformers pool and cut as training did.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    net.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    tokenizer.model_max_length = args.max_length
    return as_reward_model(net, args, tokenizer, form, args.max_length)


def load_reward_model(
    args: ModelFlags, source: Source, tokenizer: Any, form: str, max_length: int
) -> RewardModel:
    """A trained classifier, frozen."""
    labels = stored_labels(source) if source.adapter else 0
    options = {"num_labels": labels, "ignore_mismatched_sizes": True} if labels else {}
    net, missing = read_net(args, source, True, choose_device(args), **options)
    if source.adapter:
        grow_vocabulary(net, tokenizer)
        adapters.load_adapter(net, source)
        net.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    refuse_missing(net, source, missing, "Give a reward model, such as train_reward.py makes.")
    return as_reward_model(net.requires_grad_(False), args, tokenizer, form, max_length)


def as_reward_model(
    net: Any, args: ModelFlags, tokenizer: Any, form: str, max_length: int | None
) -> RewardModel:
    segments = form == "pair" and 1 in tokenizer("a", "b").get("token_type_ids", [])
    model = RewardModel(net, choose_dtype(args, net.device), segments)
    settle(model)
    if model.causal:
        pack(model, max_length)
    return model


def stored_labels(source: Source) -> int:
    """An adapter's config does not say how many labels its head has; the head's shape does."""
    stored = load_file(path) if (path := source.file(adapters.WEIGHTS)) else {}
    heads = ("score.weight", ".classifier.weight", "classifier.out_proj.weight")
    return next((len(x) for key, x in stored.items() if key.endswith(heads)), 0)


def warn_if_untrained(policy: Policy, tokenizer: Any, end_id: int) -> None:
    """A token that pretraining never saw has twins in the head, and a frozen head cannot part them."""
    head = policy.net.get_output_embeddings()
    if any(p.requires_grad for p in head.parameters()):
        return
    row = head.weight[end_id].float()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.weight.split(4096)])
    if (distances < 0.1 * distances.median()).sum() > 1:
        name = next(name for name, module in policy.net.named_modules() if module is head)
        notice(
            f"the head is frozen and cannot tell {tokenizer.decode(end_id)} from other untrained "
            f"tokens, so the model may never stop. Add --modules_to_save {name}, or choose a "
            "template that ends turns with EOS."
        )
