"""The steps from a model's files to its device, with the right weights trainable."""

import functools
import os
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlhf import probe
from rlhf.flags.groups import ADAPTER_SHAPE, ModelFlags, TuningFlags
from rlhf.messages import UserError, notice
from rlhf.model import Trunk
from rlhf.pretrained import adapters
from rlhf.pretrained.source import Source, loading
from rlhf.pretrained.speedups import replace_slow_layers

NEVER_QUANTIZED = ["lm_head", "embed_out", "score", "classifier", "pre_classifier", "pooler"]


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


def bf16_is_fast(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    # Intel's AVX-512 multiplies bf16 at half its fp32 rate. Only its AMX is faster.
    vector = cpu.get("avx512_bf16") and "Intel" not in cpu["cpu_name"]
    return bool(vector or cpu.get("amx_bf16"))


def choose_dtype(args: ModelFlags, device: torch.device) -> torch.dtype:
    if args.torch_dtype == "auto":
        return torch.bfloat16 if bf16_is_fast(device) else torch.float32
    return getattr(torch, args.torch_dtype)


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
            llm_int8_skip_modules=NEVER_QUANTIZED,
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
    """Give the tokenizer's new tokens rows, at the others' mean. Returns the modules grown."""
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
    replace_slow_layers(model)
    for module in model.net.modules():
        if type(module).__module__.startswith("bitsandbytes"):
            module.train()  # in eval() its CPU layers repack into a form with no backward


def pack(model: Trunk, max_length: int | None) -> None:
    if reason := probe.pack_if_exact(model, max_length or 0):
        notice(f"{type(model.net).__name__} runs padded, not packed: {reason}")


def refuse_missing(net: Any, source: Source, missing: list[str], remedy: str) -> None:
    if source.adapter:
        missing = [name for name in missing if not net.get_parameter(name).requires_grad]
    if missing:
        raise UserError(f"{source.name} has no weights for {', '.join(missing[:4])}. {remedy}")
