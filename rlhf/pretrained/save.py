"""Write a model folder that plain transformers, or peft, opens."""

import dataclasses
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from rlhf.flags.groups import ModelFlags, TrainingFlags
from rlhf.messages import UserError, notice
from rlhf.model import Backbone, backbone_of
from rlhf.pretrained import adapters
from rlhf.pretrained.load import load_net, read_net
from rlhf.pretrained.source import FORMAT, HEADS, USAGE, Source, loading, write_json

PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)


def stop_at(net: Any, end_ids: list[int]) -> list[int]:
    """Make the model's generation config stop at these ids too, and return all that it stops at."""
    config = net.generation_config
    try:
        config.validate(strict=True)
    except ValueError:  # transformers loads a temperature without do_sample, but will not save it
        lenient = {"validate": lambda *_, **__: None}
        config.__class__ = type(type(config).__name__, (type(config),), lenient)
    own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    config.eos_token_id = [i for i in dict.fromkeys([*end_ids, *own]) if i is not None]
    config._from_model_config = False
    return config.eos_token_id


@contextmanager
def stored_as(dtype: torch.dtype | None, weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Round the weights for the length of the block."""
    exact = {p: p.data for p in weights if dtype and p.is_floating_point() and p.dtype != dtype}
    if dtype and any(x.abs().max() > torch.finfo(dtype).max for x in exact.values()):
        notice(f"some weights are too large for {dtype}, so the model is saved unrounded")
        exact = {}
    try:
        for p in exact:
            p.data = p.data.to(dtype=dtype)
        yield
    finally:
        for p, x in exact.items():
            p.data = x


def save_model(
    model: Backbone,
    tokenizer: Any,
    usage: dict[str, Any],
    folder: Path,
    dtype: torch.dtype | None = None,
) -> None:
    net = model.net
    if hasattr(net, "adapter_config"):
        with stored_as(dtype, (p for p in net.parameters() if p.requires_grad)):
            adapters.save_adapter(net, folder)
        if net.can_generate():
            net.generation_config.save_pretrained(folder)
    else:
        save_whole(net, tokenizer, folder, dtype)
    if model.heads is not None:
        save_file(model.heads.state_dict(), folder / HEADS)
    tokenizer.save_pretrained(folder)
    if sentencepiece := getattr(tokenizer, "sentencepiece_file", None):  # GGUF conversion reads it
        (folder / "tokenizer.model").write_bytes(sentencepiece)
    write_json(folder / USAGE, {"format": FORMAT} | usage)


def write_index(folder: Path) -> None:
    """Without an index, vLLM and SGLang take every *.safetensors in a folder for the model's."""
    if (path := folder / "model.safetensors").exists():  # else it is sharded, and has one
        with safe_open(path, "pt") as file:
            index = {"metadata": {}, "weight_map": dict.fromkeys(file.keys(), path.name)}
        write_json(folder / "model.safetensors.index.json", index)


def save_whole(net: Any, tokenizer: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """A model that also reads images keeps its class, its vision tower and its processor."""
    source = getattr(net, "multimodal_source", None)
    if source:
        # The processor would prefer this file to the template that the tokenizer saves.
        template = () if tokenizer.chat_template else ("chat_template.json",)
        try:
            for name in (*PROCESSOR_FILES, *template):
                if path := source.file(name, source.base):
                    shutil.copyfile(path, folder / name)
            if net.config.get_text_config() is net.config:
                net = with_vision_tower(net, source)
        except UserError as error:  # the trained weights must be saved all the same
            notice(f"saving without the vision tower or the processor of {source.base}: {error}")
    with stored_as(dtype, net.parameters()):
        for part in (m for m in net.modules() if hasattr(m, "save_pretrained")):
            part.config.dtype = net.dtype  # a tower loads in the type that its own config names
        net.save_pretrained(folder)
    write_index(folder)


def with_vision_tower(net: Any, source: Source) -> Any:
    """transformers loaded only the language model. Put it back into the model that it came from."""
    from transformers import AutoModelForImageTextToText

    with loading(f"the model {source.base}"):
        options = source.options(source.base)
        whole = AutoModelForImageTextToText.from_pretrained(source.base, **options)
    backbone, head = backbone_of(net), whole.get_output_embeddings()
    for name, module in list(whole.named_modules()):
        if module is head or type(module) is type(backbone):
            whole.set_submodule(name, net.get_output_embeddings() if module is head else backbone)
    whole.config.text_config, whole.generation_config = net.config, net.generation_config
    whole.config.tie_word_embeddings = net.config.tie_word_embeddings
    return whole.float()  # the config names one type for all weights, and ours must not be rounded


def merged_model(model: Backbone, tokenizer: Any, args: TrainingFlags) -> Backbone:
    """Merge the adapter in the output folder into a fresh base: the one in memory may be bf16."""
    unquantized = dataclasses.replace(args, load_in_8bit=False, load_in_4bit=False)
    source, classifier = Source.find(args, args.output_dir), not model.net.can_generate()
    net, _ = load_net(unquantized, source, tokenizer, classifier, new_head=classifier)
    adapters.merge_adapter(net.float())
    net.config.get_text_config().pad_token_id = model.net.config.get_text_config().pad_token_id
    if net.can_generate():
        net.generation_config = model.net.generation_config
    merged = Backbone(net, torch.float32)
    merged.heads = model.heads
    return merged


def restore_weights(model: Backbone, args: ModelFlags, folder: Path) -> None:
    """Copy back what `save_model` wrote of everything that trains."""
    if hasattr(model.net, "adapter_config"):
        stored = load_file(folder / adapters.WEIGHTS)
    else:  # names on disk can differ from those in memory, so transformers reads them
        net, _ = read_net(args, Source.find(args, str(folder)), not model.net.can_generate())
        stored = {adapters.PREFIX + name: x for name, x in net.state_dict().items()}
    for key, tensor in adapters.trained_state(model.net).items():
        tensor.copy_(stored[key])
    if model.heads is not None:
        model.heads.load_state_dict(load_file(folder / HEADS))
