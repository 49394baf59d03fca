"""LoRA adapters on a transformers model, in peft's file format."""

import copy
import functools
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from rlhf.flags.groups import RunFlags, TuningFlags
from rlhf.flags.values import REPLACING
from rlhf.lora import LoRA, add_lora, is_linear, is_transposed, merge_lora
from rlhf.messages import UserError, notice
from rlhf.pretrained.files import ADAPTER, read_json, write_json, write_tensors
from rlhf.pretrained.layout import (
    also_ending_in,
    blocks_of,
    embedding_names,
    has_tower,
    matching,
    moved,
    of_language,
    own_paths,
    stored_name,
)
from rlhf.pretrained.loaded import LoadedModel
from rlhf.pretrained.source import Source, loading

PREFIX = "base_model.model."
LM_HEADS = (f"{PREFIX}lm_head.", f"{PREFIX}embed_out.")
# Any other setting that is switched on is a feature that we lack.
UNDERSTOOD = {
    *("peft_type", "task_type", "r", "lora_alpha", "lora_dropout", "target_modules"),
    *("modules_to_save", "base_model_name_or_path", "fan_in_fan_out", "inference_mode"),
    *("peft_version", "auto_mapping", "revision", "megatron_core", "qalora_group_size"),
    *("exclude_modules", "layers_to_transform", "layers_pattern"),  # read from the weights' names
}
PLAIN: dict[str, list[Any]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "orthogonal"],
}


@torch.no_grad()
def is_adaptable(layer: Any) -> bool:
    """Routers and grouped projections subclass Linear but compute something else, so try it."""
    if not is_linear(layer):
        return False
    if type(layer) is nn.Linear or is_transposed(layer) or is_quantized_weight(layer.weight):
        return True
    try:
        y = layer(layer.weight.new_zeros(1, layer.in_features))
    except (RuntimeError, TypeError):  # it wants other arguments or another shape
        return False
    return isinstance(y, torch.Tensor) and y.shape == (1, layer.out_features)


def is_quantized_weight(weight: torch.Tensor) -> bool:
    return type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.itemsize < 2


def is_bypassed(net: Any, name: str) -> bool:
    """A state-space layer hands these weights straight to its kernels, past any adapter."""
    parent, _, own = name.rpartition(".")
    is_state_space = all(hasattr(net.get_submodule(parent), x) for x in ("A_log", "D"))
    return is_state_space and own in ("dt_proj", "out_proj")


def resumed_targets(args: TuningFlags) -> list[str] | None:
    """A resumed run keeps its checkpoint's targets, even if the default has changed since."""
    if (
        not (isinstance(args, RunFlags) and args.resume)
        or Path(args.output_dir, REPLACING).exists()
    ):
        return None
    for path in sorted(Path(args.output_dir).glob("checkpoint-*/adapter_config.json")):
        with suppress(ValueError):  # the run reports a damaged checkpoint, and passes over it
            return read_json(path)["target_modules"]
    return None


def new_adapter_config(
    loaded: LoadedModel, args: TuningFlags, also_train: list[str]
) -> dict[str, Any]:
    net = loaded.net
    in_blocks = set(blocks_of(net).modules())
    linear = [name for name, m in net.named_modules() if m in in_blocks and is_adaptable(m)]
    linear = [name for name in linear if not is_bypassed(net, name)]
    short = sorted({name.rpartition(".")[2] for name in linear})
    for flag in ("target_modules", "modules_to_save"):
        for pattern in getattr(args, flag):
            found = of_language(net, matching(loaded, [pattern]))
            if not found and pattern not in ("all", "all-linear"):
                raise UserError(f"--{flag} {pattern} matches no module. Try {', '.join(short)}.")
    targets = [name for name in args.target_modules if name not in ("all", "all-linear")]
    if targets != args.target_modules or not targets:
        targets += short if matching(loaded, short) == linear else linear
    if (own := of_language(net, found := matching(loaded, targets))) != found:
        targets = own
    targets = resumed_targets(args) or targets
    if bypassed := [name for name in matching(loaded, targets) if is_bypassed(net, name)]:
        notice(f"the model may bypass LoRA on {bypassed[0]}, and peft may refuse such an adapter")
    whole = sorted({*args.modules_to_save, *also_train})
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if net.can_generate() else "SEQ_CLS",
        "r": args.lora_rank,
        "lora_alpha": args.lora_alpha,
        "lora_dropout": args.lora_dropout,
        "target_modules": targets,
        "modules_to_save": whole + also_ending_in(loaded, whole, whole) or None,
        "fan_in_fan_out": any(
            is_transposed(net.get_submodule(n)) for n in matching(loaded, targets)
        ),
    }


def attach(loaded: LoadedModel, config: dict[str, Any], targets: list[str] | None = None) -> None:
    """Freeze the model, and add the adapter."""
    net = loaded.net
    net.requires_grad_(False)
    saved = matching(loaded, config.get("modules_to_save") or [])
    for name in saved:  # copied, as in peft, which unties a tied head from the embedding
        module = copy.deepcopy(net.get_submodule(name))
        if not all(p.is_floating_point() for p in module.parameters()):
            raise UserError(
                f"{name} is quantized and cannot train. Drop it from --modules_to_save."
            )
        net.set_submodule(name, module.float().requires_grad_())
    targets = matching(loaded, config["target_modules"]) if targets is None else targets
    targets = [t for t in targets if not any(f"{t}.".startswith(f"{name}.") for name in saved)]
    for name in targets:
        if not is_adaptable(net.get_submodule(name)):
            raise UserError(f"{name} is not a plain linear layer. Move it to --modules_to_save.")
    add_lora(net, targets, config["r"], config["lora_alpha"], config.get("lora_dropout", 0.0))
    loaded.adapter_config, loaded.carried_weights = config, resized_weights(loaded)


def trained_state(net: Any) -> dict[str, torch.Tensor]:
    return {PREFIX + name: p.detach() for name, p in net.named_parameters() if p.requires_grad}


def resized_weights(loaded: LoadedModel) -> dict[str, torch.Tensor]:
    """Those that do not train and yet differ from the base's, as the vocabulary has grown."""
    net = loaded.net
    if len(net.get_input_embeddings().weight) == loaded.vocabulary:
        return {}
    weights = {PREFIX + name: net.get_parameter(name) for name in embedding_names(net)}
    return {key: p.detach() for key, p in weights.items() if not p.requires_grad}


def fit_vocabulary(loaded: LoadedModel, source: Source) -> None:
    """An adapter that was trained on resized embeddings carries them, so take on their size."""
    net = loaded.net
    stored = read_weights(source, loaded)
    for name in embedding_names(net):
        x = stored.get(PREFIX + name, stored.get(PREFIX + ".base.".join(name.rsplit(".", 1))))
        if x is not None and len(x) != len(net.get_parameter(name)):
            net.resize_token_embeddings(len(x), mean_resizing=False)


def read_weights(source: Source, loaded: LoadedModel | None = None) -> dict[str, torch.Tensor]:
    """Under the names that the model has, whichever class the file was written for."""
    if not (path := source.file(ADAPTER)):
        raise UserError(f"{source.adapter} has no {ADAPTER}. Save it again, as safetensors.")
    with loading(f"the adapter {source.adapter}"):
        stored = {key.replace(".base_layer.", ".base."): x for key, x in load_file(path).items()}
    # Beside an embedding that trains whole, peft may save both copies that it keeps of it.
    spare = re.compile(r"\.(modules_to_save|original_module)\.")
    paths = own_paths(loaded) if loaded and has_tower(loaded) else {}
    paths = {PREFIX + other: PREFIX + own for other, own in paths.items()}
    return {moved(key, paths): x for key, x in stored.items() if not spare.search(key)}


def without_tower(stored: dict[str, Any], loaded: LoadedModel, source: Source) -> dict[str, Any]:
    """Training on text leaves a vision encoder as it was, so nothing is lost with it."""
    modules = {PREFIX + name for name, _ in loaded.net.named_modules()}
    base = functools.cache(loaded.tensors)  # it opens every shard, and few adapters need it
    absent = {
        key for key in stored if re.sub(r"\.(lora_.*|base\.\w+|\w+)$", "", key) not in modules
    }

    def has_trained(key: str) -> bool:
        if ".lora_" in key:
            return ".lora_B." in key and bool(stored[key].any())
        old = base().get(key.removeprefix(PREFIX))
        return old is None or not torch.equal(old().to(stored[key]), stored[key])

    if trained := list(filter(has_trained, sorted(absent))):
        raise UserError(
            f"{source.adapter} has trained {trained[0]}, which is no part of the language model "
            f"of {source.base}. Merge it with peft, and give the merged model."
        )
    return {key: x for key, x in stored.items() if key not in absent}


def unlisted_modules(loaded: LoadedModel, listed: list[str], stored: dict[str, Any]) -> list[str]:
    """Those that the file holds whole, and that its config names only by the end of a word."""
    found = []
    for name in also_ending_in(loaded, listed, [pattern.rpartition(".")[2] for pattern in listed]):
        keys = [key for key in stored if key.startswith(f"{PREFIX}{name}.")]
        if keys and not any(".lora_" in key for key in keys):
            found.append(name)
    return found


def stored_targets(
    loaded: LoadedModel, config: dict[str, Any], stored: dict[str, Any]
) -> list[str]:
    """The layers that an adapter has weights for, and those that its config says it must have."""
    named = matching(loaded, config["target_modules"])
    targets = [
        name for name, _ in loaded.net.named_modules() if f"{PREFIX}{name}.lora_A.weight" in stored
    ]
    if not has_tower(loaded):  # beside one, the config may name the layers as another class does
        targets = [name for name in targets if name in named]
    if all(config.get(key) is None for key in ("exclude_modules", "layers_to_transform")):
        targets += [name for name in of_language(loaded.net, named) if name not in targets]
    return targets


def load_adapter(loaded: LoadedModel, source: Source, also_train: list[str] | None = None) -> None:
    """`also_train` names a new classifier's head, which trains whole beside the adapter."""
    net = loaded.net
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
        stored = read_weights(source, loaded)
    if config.get("modules_to_save"):
        config["modules_to_save"] += unlisted_modules(loaded, config["modules_to_save"], stored)
    if also_train:
        whole = sorted({*(config.get("modules_to_save") or []), *also_train})
        config |= {"modules_to_save": whole, "task_type": "SEQ_CLS"}
        # A classifier has no use for what a language model's head learnt.
        stored = {key: x for key, x in stored.items() if not key.startswith(LM_HEADS)}
    if has_tower(loaded):
        stored = without_tower(stored, loaded, source)
    attach(loaded, config, stored_targets(loaded, config, stored))

    wanted = trained_state(net)
    new = tuple(f"{PREFIX}{name}." for name in also_train or [])
    stored = {key: x for key, x in wanted.items() if key.startswith(new)} | stored
    wrong = [key for key, x in wanted.items() if key not in stored or stored[key].shape != x.shape]
    frozen = {PREFIX + name: x for name, x in net.state_dict().items()}
    # Embeddings that the adapter carries replace the base's, and are saved with it again.
    carried = {PREFIX + name for name in embedding_names(net)} & stored.keys() - wanted.keys()
    wanted |= {key: frozen[key] for key in carried if frozen[key].shape == stored[key].shape}
    loaded.carried_weights |= {key: stored[key].clone() for key in carried}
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


def stored_labels(source: Source) -> int:
    """An adapter's config does not say how many labels its head has; the head's shape does."""
    stored = read_weights(source) if source.adapter else {}
    heads = (
        "score.weight",
        ".classifier.weight",
        "classifier.out_proj.weight",
        "head.out_proj.weight",
    )
    return next((len(x) for key, x in stored.items() if key.endswith(heads)), 0)


def save_adapter(loaded: LoadedModel, folder: Path, dtype: torch.dtype | None = None) -> None:
    net = loaded.net
    base, revision = loaded.name, loaded.revision
    base = str(Path(base).resolve()) if Path(base).is_dir() else base
    state = {key.replace(".base.", ".base_layer."): x for key, x in loaded.carried_weights.items()}
    state |= {key: x.contiguous() for key, x in trained_state(net).items()}
    if dtype and all(x.abs().max() <= torch.finfo(dtype).max for x in state.values()):
        state = {key: x.to(dtype) for key, x in state.items()}
    elif dtype:
        notice(f"some weights are too large for {dtype}, so the adapter is saved unrounded")
    config = loaded.adapter_config | {"base_model_name_or_path": base, "revision": revision}
    if net.can_generate() and has_tower(loaded):
        # In full, as short names might also match the vision encoder's layers.
        adapted = [name for name, layer in net.named_modules() if isinstance(layer, LoRA)]
        config["target_modules"] = [stored_name(loaded, name) for name in adapted]
        whole = matching(loaded, config.get("modules_to_save") or [])
        config["modules_to_save"] = [stored_name(loaded, name) for name in whole] or None
        state = {PREFIX + stored_name(loaded, k.removeprefix(PREFIX)): x for k, x in state.items()}
    write_tensors(folder / ADAPTER, state, {"format": "pt"})
    write_json(folder / "adapter_config.json", config)


def is_tied(net: Any) -> bool:
    """Whether the head is the embedding still."""
    head = net.get_output_embeddings()
    weight = None if isinstance(head, LoRA) else getattr(head, "weight", None)
    return weight is net.get_input_embeddings().weight


def merge_adapter(loaded: LoadedModel) -> None:
    merge_lora(loaded.net)
    loaded.adapter_config = {}


def set_lora_dropout(net: Any, dropout: float) -> None:
    for layer in net.modules():
        if isinstance(layer, LoRA):
            layer.dropout = dropout
