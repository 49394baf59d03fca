"""LoRA adapters on a transformers model, in peft's file format."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from rlhf.flags.groups import TuningFlags
from rlhf.lora import LoRA, add_lora, is_linear, is_transposed, merge_lora
from rlhf.messages import UserError
from rlhf.pretrained.source import Source, loading, read_json, write_json

PREFIX = "base_model.model."
WEIGHTS = "adapter_model.safetensors"
LM_HEADS = (f"{PREFIX}lm_head.", f"{PREFIX}embed_out.")
# Any other setting that is switched on is a feature that we lack.
UNDERSTOOD = {
    *("peft_type", "task_type", "r", "lora_alpha", "lora_dropout", "target_modules"),
    *("modules_to_save", "base_model_name_or_path", "fan_in_fan_out", "inference_mode"),
    *("peft_version", "auto_mapping", "revision", "megatron_core", "qalora_group_size"),
    *("exclude_modules", "layers_to_transform", "layers_pattern"),  # the weights' names show these
}
PLAIN: dict[str, list[Any]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "orthogonal"],
}


def blocks_of(net: Any) -> nn.ModuleList:
    lists = [module for module in net.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))


def matching(net: Any, patterns: list[str] | str) -> list[str]:
    """Module names as peft matches them: by their last parts, or by one regular expression."""
    names = [name for name, _ in net.named_modules()]
    if isinstance(patterns, str):
        return [name for name in names if re.fullmatch(patterns, name)]
    return [name for name in names if any(f".{name}".endswith(f".{p}") for p in patterns)]


def new_adapter_config(net: Any, args: TuningFlags, also_train: list[str]) -> dict[str, Any]:
    in_blocks = set(blocks_of(net).modules())
    linear = [name for name, m in net.named_modules() if is_linear(m) and m in in_blocks]
    short = sorted({name.rpartition(".")[2] for name in linear})
    for flag in ("target_modules", "modules_to_save"):
        for pattern in getattr(args, flag):
            if not matching(net, [pattern]) and pattern not in ("all", "all-linear"):
                raise UserError(f"--{flag} {pattern} matches no module. Try {', '.join(short)}.")
    targets = [name for name in args.target_modules if name not in ("all", "all-linear")]
    if targets != args.target_modules or not targets:
        targets += short if matching(net, short) == linear else linear
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if net.can_generate() else "SEQ_CLS",
        "r": args.lora_rank,
        "lora_alpha": args.lora_alpha,
        "lora_dropout": args.lora_dropout,
        "target_modules": targets,
        "modules_to_save": sorted({*args.modules_to_save, *also_train}) or None,
        "fan_in_fan_out": any(is_transposed(net.get_submodule(n)) for n in matching(net, targets)),
    }


def attach(net: Any, config: dict[str, Any], targets: list[str] | None = None) -> None:
    """Freeze the model, add the adapter, and note its config as `net.adapter_config`."""
    net.requires_grad_(False)
    whole = config.get("modules_to_save") or []
    saved = [name for name, _ in net.named_modules() if name.endswith(tuple(whole))]
    for name in saved:  # a copy, as in peft: a tied head and embedding part ways
        module = copy.deepcopy(net.get_submodule(name))
        if not all(p.is_floating_point() for p in module.parameters()):
            raise UserError(
                f"{name} is quantized and cannot train. Drop it from --modules_to_save."
            )
        net.set_submodule(name, module.float().requires_grad_())
    targets = matching(net, config["target_modules"]) if targets is None else targets
    targets = [t for t in targets if not any(f"{t}.".startswith(f"{name}.") for name in saved)]
    for name in targets:
        if not is_linear(net.get_submodule(name)):
            raise UserError(
                f"LoRA needs a linear layer, and {name} is none. Use --modules_to_save."
            )
    add_lora(net, targets, config["r"], config["lora_alpha"], config.get("lora_dropout", 0.0))
    net.adapter_config = config


def trained_state(net: Any) -> dict[str, torch.Tensor]:
    return {PREFIX + name: p.detach() for name, p in net.named_parameters() if p.requires_grad}


def load_adapter(net: Any, source: Source, also_train: list[str] | None = None) -> None:
    """`also_train` names modules that join the adapter, whether or not it has weights for them."""
    with loading(f"the adapter {source.adapter}"):
        config = read_json(source.file("adapter_config.json") or "")
        if config.get("peft_type") != "LORA":
            raise UserError(
                f"{source.adapter} is {config.get('peft_type')}, and only LoRA is read."
            )
        for key, value in config.items():
            if value and key not in UNDERSTOOD and value not in PLAIN.get(key, []):
                raise UserError(
                    f"{source.adapter} uses {key}={value}, which is not implemented here. "
                    "Merge it with peft, and give the merged model."
                )
        if not (path := source.file(WEIGHTS)):
            raise UserError(f"{source.adapter} has no {WEIGHTS}. Save it again, as safetensors.")
        stored = {key.replace(".base_layer.", ".base."): x for key, x in load_file(path).items()}
    targets = matching(net, config["target_modules"])
    if any(config.get(key) is not None for key in ("exclude_modules", "layers_to_transform")):
        targets = [name for name in targets if f"{PREFIX}{name}.lora_A.weight" in stored]
    if also_train:
        whole = sorted({*(config.get("modules_to_save") or []), *also_train})
        config |= {"modules_to_save": whole, "task_type": "SEQ_CLS"}
        # A classifier has no use for what a language model's head learnt.
        stored = {key: x for key, x in stored.items() if not key.startswith(LM_HEADS)}
    attach(net, config, targets)

    wanted = trained_state(net)
    new = tuple(f"{PREFIX}{name}." for name in also_train or [])
    stored = {key: x for key, x in wanted.items() if key.startswith(new)} | stored
    wrong = [key for key, x in wanted.items() if key not in stored or stored[key].shape != x.shape]
    frozen = {PREFIX + name: x for name, x in net.state_dict().items()}
    for key in stored.keys() - wanted.keys():  # peft may add copies of weights that never trained
        if key not in frozen or not torch.equal(stored[key].to(frozen[key]), frozen[key]):
            wrong.append(key)
    if wrong or not wanted:
        raise UserError(
            f"the adapter {source.adapter} does not fit {source.base}: "
            f"{', '.join(sorted(wrong)[:3])} "
            "is missing, unknown or of another shape. Give the base model that it was trained on."
        )
    for key, tensor in wanted.items():
        tensor.copy_(stored[key])


def save_adapter(net: Any, base: str, folder: Path) -> None:
    base = str(Path(base).resolve()) if Path(base).is_dir() else base
    state = {key: x.contiguous() for key, x in trained_state(net).items()}
    save_file(state, folder / WEIGHTS, metadata={"format": "pt"})
    origin = {"base_model_name_or_path": base, "revision": getattr(net, "revision", None)}
    write_json(folder / "adapter_config.json", net.adapter_config | origin)


def merge_adapter(net: Any, dtype: torch.dtype | None = None) -> None:
    """`dtype` rounds each layer as it is merged, so that the model is never whole in fp32."""
    merge_lora(net, dtype)
    del net.adapter_config
    head = net.get_output_embeddings()
    if head is not None and head.weight is not net.get_input_embeddings().weight:
        # Otherwise loading would tie the two again, and lose one of them.
        net.config.tie_word_embeddings = net.config.get_text_config().tie_word_embeddings = False


def drop_lora_dropout(net: Any) -> None:
    for layer in net.modules():
        if isinstance(layer, LoRA):
            layer.dropout = 0.0
