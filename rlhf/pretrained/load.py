"""The steps by which every kind of model loads: `load_net`, `choose_trained`, then `place`."""

import copy
import dataclasses
import functools
import os
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlhf.compat.internals import has_class_for
from rlhf.fast import probes
from rlhf.fast.compile import compile_blocks
from rlhf.fast.compiled_packing import CompiledPacking
from rlhf.flags.groups import ModelFlags, TrainingFlags, TuningFlags
from rlhf.messages import UserError, notice
from rlhf.model import Backbone, Policy, backbone_of
from rlhf.pretrained import adapters
from rlhf.pretrained.fingerprints import check_base
from rlhf.pretrained.layout import blocks_of, embedding_names
from rlhf.pretrained.loaded import LoadedModel
from rlhf.pretrained.source import Source, loading, position_limit
from rlhf.pretrained.tensors import stays_fp32

F = TypeVar("F", bound=ModelFlags)
MAX_ROUNDING_ERROR = 0.2  # nats; most models have under 0.06 in bf16
NEVER_QUANTIZED = ["lm_head", "embed_out", "score", "classifier", "pre_classifier", "pooler"]


def choose_device(args: ModelFlags) -> torch.device:
    """This rank's device. A GPU also becomes torch's current one, as nccl requires."""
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
    if args.torch_dtype != "auto":
        return getattr(torch, args.torch_dtype)
    if bf16_is_fast(device):
        return torch.bfloat16
    # As on a T4. Without a gradient scaler, training in float16 would underflow.
    half = device.type == "cuda" and args.has_grad_scaler
    return torch.float16 if half else torch.float32


def auto_class(source: Source, classifier: bool) -> Any:
    import transformers as hf

    config = source.config()
    choices: list[Any] = [hf.AutoModelForSequenceClassification]
    if not classifier:  # some language models come only together with a vision encoder
        choices = [hf.AutoModelForCausalLM]
        choices += [] if config.is_encoder_decoder else [hf.AutoModelForImageTextToText]
    for auto in choices:
        if has_class_for(auto, config) or auto.__name__ in getattr(config, "auto_map", {}):
            return auto
    kind = "sequence classifier" if classifier else "causal language model"
    raise UserError(
        f"{source.base} is of the family {config.model_type}, for which transformers "
        f"{hf.__version__} has no {kind}. Give a {kind} of another family."
    )


def read_net(
    args: ModelFlags, source: Source, classifier: bool, **options: Any
) -> tuple[LoadedModel, list[str]]:
    """The base model in its stored type, and the names of the weights that its files lack.

    It stays on the host until `place` has cast it. Only quantized weights load on the device.
    """
    from transformers import BitsAndBytesConfig

    auto, config = auto_class(source, classifier), source.config()
    if getattr(config, "quantization_config", None):
        options["device_map"] = {"": choose_device(args)}
    elif args.load_in_8bit or args.load_in_4bit:
        options["device_map"] = {"": choose_device(args)}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit=args.load_in_8bit,
            load_in_4bit=args.load_in_4bit,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=choose_dtype(args, choose_device(args)),
            llm_int8_skip_modules=NEVER_QUANTIZED,
        )
    torch.manual_seed(args.seed)  # new weights start alike on every rank, and after a resume
    with loading(f"the model {source.base}"):
        net, report = auto.from_pretrained(
            folder := source.folder(source.base, weights=True),
            dtype="auto",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # the hub's need a connection, and may have no backward
            **options | source.common,
        )
    revision = source.revisions.get(source.base)
    loaded = LoadedModel(net, source.base, revision, folder, config, report)
    loaded.stored_paths = stored_paths(net, config) if loaded.is_text_part else {}
    missing = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
    return loaded, sorted(missing)


def stored_paths(net: Any, config: Any) -> dict[str, str]:
    """Where the backbone and the head of a language model lie in its checkpoint's own class."""
    from transformers import AutoModelForImageTextToText

    if not has_class_for(AutoModelForImageTextToText, config):
        return {}
    with torch.device("meta"):
        whole = AutoModelForImageTextToText.from_config(copy.deepcopy(config))
    paths = {}
    for own, child in net.named_children():
        for path, module in whole.named_modules():
            if child is net.get_output_embeddings():
                is_same = module is whole.get_output_embeddings()
            else:
                is_same = child is backbone_of(net) and type(module) is type(child)
            if is_same:
                paths[own] = path
    return paths


def load_net(
    args: ModelFlags,
    source: Source,
    tokenizer: Any,
    classifier: bool = False,
    new_head: bool = False,
) -> tuple[LoadedModel, list[str]]:
    """The model with its adapter, if it has one, and the names of its modules with new weights."""
    labels = 1 if new_head else adapters.stored_labels(source) if classifier else 0
    options: dict[str, Any] = {"num_labels": labels} if labels else {}
    if labels == 1:  # the starting config may name a loss for several classes
        options["problem_type"] = None
    loaded, missing = read_net(args, source, classifier, **options)
    if classifier and missing and not labels:  # a config that lists no labels is taken to have two
        del loaded
        loaded, missing = read_net(args, source, classifier, num_labels=1)
    net = loaded.net
    if source.adapter:
        check_base(source)
        adapters.fit_vocabulary(loaded, source)
    grown, head = grow_vocabulary(net, tokenizer), []
    if new_head:
        children = net.named_children()
        head = [n for n, m in children if m is not net.base_model and list(m.parameters())]
        if new := sorted({n.rpartition(".")[0] for n in missing if not n.startswith(tuple(head))}):
            notice(f"{source.base} has no weights for {', '.join(new[:4])}, which start at random")
        if missing and not adapters.stored_labels(source):
            report_random_head(args, source)
        head, missing = head + new, []
    if source.adapter:
        adapters.load_adapter(loaded, source, also_train=head)
        missing = [name for name in missing if not net.get_parameter(name).requires_grad]
    if missing:
        kind = "reward model, as train_reward.py makes" if classifier else "causal language model"
        raise UserError(
            f"{source.name} has no weights for {', '.join(missing[:4])}. Give a {kind}."
        )
    return loaded, grown + head


def report_random_head(args: ModelFlags, source: Source) -> None:
    if isinstance(args, TrainingFlags) and args.max_steps == 0:
        raise UserError(
            f"{source.name} has no head with one output, so --max_steps 0 would evaluate a random "
            "one. Train it first, or give a reward model."
        )
    config = source.config()
    if "Classification" in str(config.architectures):
        notice(
            f"the head of {source.base} has {config.num_labels} labels, and a reward model needs "
            "one output, so a random head replaces it. To score with the trained head, give the "
            "model as --reward_model_name_or_path, with a --reward_label."
        )


def is_quantized(net: Any) -> bool:
    return getattr(net, "is_quantized", False)


def grow_vocabulary(net: Any, tokenizer: Any) -> list[str]:
    """Add an embedding, the mean of the others, for each new token. Returns what must train."""
    size = len(net.get_input_embeddings().weight)
    if len(tokenizer) <= size:
        return []
    notice(f"the tokenizer has {len(tokenizer) - size} tokens that the model lacks, so it grows")
    net.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for parameter in map(net.get_parameter, embedding_names(net)):
        parameter.data[size:] = parameter.data[:size].mean(0)
    grown = (net.get_input_embeddings(), net.get_output_embeddings())
    return [name for name, module in net.named_modules() if module in grown]


def refuse_unmergeable(loaded: LoadedModel) -> None:
    if loaded.is_quantized:
        raise UserError(
            f"{loaded.name} is stored quantized, so no adapter can be merged into it. Keep "
            "the adapter (--merge_lora false), or give the unquantized model."
        )


def refuse_untrainable(loaded: LoadedModel, args: TuningFlags, source: Source) -> None:
    net = loaded.net
    if is_quantized(net) and getattr(source.config(), "quantization_config", None):
        stored = f"{source.base} is stored quantized"
        if not net.hf_quantizer.is_trainable:
            raise UserError(f"{stored}, in a form with no backward. Give the unquantized model.")
        if not args.use_peft:
            raise UserError(f"{stored}, so only an adapter can train. Add --use_peft.")
    if args.merge_lora:
        refuse_unmergeable(loaded)
    config = net.config.get_text_config()
    if getattr(config, "output_router_logits", False) and not args.ignore_router_loss:
        raise UserError(
            f"the config of {source.base} asks for a router loss (output_router_logits), which is "
            "not implemented. Add --ignore_router_loss to train without it."
        )


def choose_trained(loaded: LoadedModel, args: TuningFlags, source: Source, new: list[str]) -> None:
    """`new` names the modules with fresh weights, which must train even under LoRA."""
    net = loaded.net
    refuse_untrainable(loaded, args, source)
    if args.use_peft and source.adapter:
        # Dropout belongs to a run, and not to what an adapter has learnt.
        adapters.set_lora_dropout(net, args.lora_dropout)
        loaded.adapter_config["lora_dropout"] = args.lora_dropout
        if frozen := [n for n in new if not next(net.get_submodule(n).parameters()).requires_grad]:
            raise UserError(
                f"{', '.join(frozen)} must train, but the adapter {source.adapter} leaves that "
                "frozen. Start from its merged model, or keep its template."
            )
    elif args.use_peft:
        adapters.attach(loaded, adapters.new_adapter_config(loaded, args, new))
    else:
        if source.adapter:
            net.to(choose_device(args)).float()
            adapters.merge_adapter(loaded)
        net.requires_grad_()
        if args.num_layers_unfrozen >= 0:
            blocks = blocks_of(net)
            blocks[: max(len(blocks) - args.num_layers_unfrozen, 0)].requires_grad_(False)
            for name, module in net.named_modules():
                if isinstance(module, nn.Embedding) and name not in new:
                    module.requires_grad_(False)
    if args.compile:
        compile_blocks(blocks_of(net))
    if args.gradient_checkpointing:  # transformers' own does nothing in eval()
        for block in blocks_of(net):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def cast_input(dtype: torch.dtype, layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].to(dtype)


def in_fp32(forward: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Autocast would round a router's scores again, and send some tokens to other experts."""
    with torch.autocast(x.device.type, enabled=False):
        return forward(x.float(), *args, **kwargs)


def place(model: Backbone, device: torch.device) -> None:
    """Move each weight to the device in its final type. Frozen matrices take the compute type."""
    net = model.net
    trains = any(parameter.requires_grad for parameter in net.parameters())
    exported = trains and not model.loaded.adapter_config  # then even frozen weights are saved
    head = net.get_output_embeddings()
    # `logprobs.center_of` needs the head as it is stored, not already rounded.
    unrounded = {p for p in head.parameters() if p.dtype != model.dtype} if head else set()
    unrounded |= {p for name, p in net.named_parameters() if stays_fp32(net, name)}
    for p in net.parameters():
        if not adapters.is_quantized_weight(p):
            exact = exported or p.requires_grad or p.squeeze().ndim < 2 or p in unrounded
            # The copy also frees the weight from the file that it was mapped from.
            p.data = p.data.to(device, torch.float32 if exact else model.dtype, copy=True)
    if not is_quantized(net):
        net.to(device)  # its buffers
    for name, layer in net.named_modules() if model.dtype.itemsize < 4 else []:
        weight = layer._parameters.get("weight")
        is_matrix = weight in unrounded and weight.ndim == 2 and not isinstance(layer, nn.Embedding)
        if is_matrix and stays_fp32(net, f"{name}.weight"):
            layer.forward = functools.partial(in_fp32, layer.forward)
    for layer in (m for m in net.modules() if type(m).__module__.startswith("bitsandbytes")):
        # Autocast does not reach these layers, which answer in the type that they are given.
        layer.register_forward_pre_hook(functools.partial(cast_input, model.dtype))
        layer.train()  # in eval() its CPU layers repack into a form with no backward


def flags_if_inexact(model: Backbone, args: F, tokenizer: Any) -> F | None:
    """If `auto` chose 16 bits and the model does not bear them, the flags to load it again with."""
    name, dtype = model.loaded.name, str(model.dtype).removeprefix("torch.")
    if model.dtype == torch.float16 and probes.overflows(model):
        if args.torch_dtype != "auto":
            raise UserError(f"{name} overflows float16. Use --torch_dtype float32.")
        notice(f"{name} overflows float16, so it runs in float32")
        return dataclasses.replace(args, torch_dtype="float32")
    is_our_choice = args.torch_dtype == "auto" and model.dtype != torch.float32
    if not (is_our_choice and isinstance(model, Policy)) or is_quantized(model.net):
        return None
    if (error := probes.rounding_error(model, tokenizer)) <= MAX_ROUNDING_ERROR:
        return None
    notice(f"{dtype} moves the log-probs of {name} by {error:.2f}, so it runs in float32")
    return dataclasses.replace(args, torch_dtype="float32")


def pack(model: Backbone, compiled: bool = False) -> None:
    if reason := probes.pack_if_exact(model):
        also = ", so --compile has no effect" if compiled else ""
        notice(f"{type(model.net).__name__} runs padded, not packed{also}: {reason}")
    elif compiled:  # only now, so that the trials compile nothing
        model.packing = CompiledPacking


def second_model(args: ModelFlags, name: str, like: Backbone, kind: type[F]) -> tuple[F, Any]:
    """The flags and the tokenizer of a model that reads the same batches as the policy `like`."""
    source = Source.find(args, name)
    tokenizer, own = source.tokenizer(), Source.of(args).tokenizer(args.tokenizer_name_or_path)
    if not own.get_vocab().items() <= tokenizer.get_vocab().items():
        raise UserError(
            f"{name} has another vocabulary than {args.model_name_or_path}, so it cannot read the "
            "same tokens. Give a model with the same tokenizer."
        )
    if (limit := position_limit(source.config(), tokenizer)) < (args.max_length or 0):
        raise UserError(f"{name} has only {limit} positions. Lower --max_length to that.")
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(kind)}
    values |= {"model_name_or_path": name, "peft_path": None, "revision": None}
    values["torch_dtype"] = str(like.dtype).removeprefix("torch.")
    return kind(**values), tokenizer
