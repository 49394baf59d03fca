"""Write a model folder that plain transformers, or peft, opens."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from rlhf.flags.groups import ModelFlags, TrainingFlags
from rlhf.model import Backbone
from rlhf.pretrained import adapters
from rlhf.pretrained.load import grow_vocabulary, read_net
from rlhf.pretrained.policies import HEADS
from rlhf.pretrained.source import CARD, FORMAT, Source, write_json


def stop_at(net: Any, end_ids: list[int]) -> list[int]:
    """Make the model's generation config stop at these ids too, and return all that it stops at."""
    config = net.generation_config
    try:
        config.validate(strict=True)
    except ValueError:  # transformers loads such a config, but would refuse to save it
        config = net.generation_config = type(config)(eos_token_id=config.eos_token_id)
    own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    config.eos_token_id = [i for i in dict.fromkeys([*end_ids, *own]) if i is not None]
    config._from_model_config = False
    return config.eos_token_id


def save_model(
    model: Backbone, tokenizer: Any, card: dict[str, Any], args: TrainingFlags, folder: Path
) -> None:
    net = model.net
    if hasattr(net, "adapter_config"):
        adapters.save_adapter(net, net.name_or_path, folder)
        if net.can_generate():
            net.generation_config.save_pretrained(folder)
    else:
        net.save_pretrained(folder)
    if model.heads is not None:
        save_file(model.heads.state_dict(), folder / HEADS)
    tokenizer.save_pretrained(folder)
    write_json(folder / CARD, {"format": FORMAT} | card)


def read_again(model: Backbone, args: ModelFlags, source: Source) -> Any:
    """A model of the same kind from disk: on the CPU, and not quantized."""
    whole = dataclasses.replace(args, load_in_8bit=False, load_in_4bit=False)
    classifier = not model.net.can_generate()
    options = {"num_labels": 1, "ignore_mismatched_sizes": True} if classifier else {}
    return read_net(whole, source, classifier, **options)[0]


def save_merged(
    model: Backbone, tokenizer: Any, card: dict[str, Any], args: TrainingFlags, folder: Path
) -> None:
    """Merge the adapter in the output folder into a fresh base: the one in memory is rounded."""
    source = Source.find(args, args.output_dir)
    net = read_again(model, args, source).float()
    grow_vocabulary(net, tokenizer)
    adapters.load_adapter(net, source)
    adapters.merge_adapter(net)
    net.config.get_text_config().pad_token_id = model.net.config.get_text_config().pad_token_id
    if net.can_generate():
        net.generation_config = model.net.generation_config
    merged = Backbone(net, torch.float32)
    merged.heads = model.heads
    save_model(merged, tokenizer, card, args, folder)


def restore_weights(model: Backbone, args: ModelFlags, folder: Path) -> None:
    """Copy back what `save_model` wrote of everything that trains."""
    if hasattr(model.net, "adapter_config"):
        stored = load_file(folder / adapters.WEIGHTS)
    else:  # names on disk can differ from those in memory, so transformers reads them
        net = read_again(model, args, Source.find(args, str(folder)))
        stored = {adapters.PREFIX + name: x for name, x in net.state_dict().items()}
    for key, tensor in adapters.trained_state(model.net).items():
        tensor.copy_(stored[key])
    if model.heads is not None:
        model.heads.load_state_dict(load_file(folder / HEADS))
