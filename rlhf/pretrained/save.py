"""A result is the starting folder, with only what training changed.

Whatever reads the starting model then reads the result, however transformers would rewrite it.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from rlhf.compat import internals
from rlhf.flags.groups import ModelFlags
from rlhf.messages import notice
from rlhf.model import Backbone
from rlhf.pretrained import adapters
from rlhf.pretrained.files import HEADS, TEMPLATES, USAGE, write_json, write_tensors
from rlhf.pretrained.load import read_net
from rlhf.pretrained.loaded import LoadedModel, LoadedTokenizer, changes, tokenizer_settings
from rlhf.pretrained.source import FORMAT, Source, as_ids
from rlhf.pretrained.tensors import write_weights

Files = dict[str, bytes]
Settings = dict[str, Any]


def stop_at(net: Any, end_ids: list[int]) -> list[int]:
    """Make the model's generation config stop at these ids too, and return all that it stops at."""
    config = net.generation_config
    own = as_ids(config.eos_token_id)
    ends = [i for i in dict.fromkeys([*end_ids, *own]) if i is not None]
    if set(ends) - set(own):
        config.eos_token_id = ends
        internals.mark_as_edited(config)
    return ends


def stop_as_adapter_does(net: Any, source: Source) -> None:
    """Its end tokens may be more than its base's."""
    if source.adapter:
        stop_at(net, source.end_ids())


def updated(settings: Settings, changed: Settings) -> Settings:
    for key, value in changed.items():
        is_nested = key.endswith("_config") and isinstance(settings.get(key), dict) and value
        settings = settings | {key: updated(settings[key], value) if is_nested else value}
    return settings


def edit(files: Files, name: str, changed: Settings) -> None:
    """A file in which nothing changes keeps its very bytes."""
    old = json.loads(files.get(name, "{}"))
    if (new := updated(old, changed)) != old:
        files[name] = (json.dumps(new, indent=2, ensure_ascii=False) + "\n").encode()


def everywhere(config: Settings, changed: Settings) -> Settings:
    """These changes, wherever the config or one of its parts has a value for their keys."""
    parts = {k: x for k, x in config.items() if k.endswith("_config") and isinstance(x, dict)}
    own = {key: value for key, value in changed.items() if config.get(key) is not None}
    return own | {k: found for k, x in parts.items() if (found := everywhere(x, changed))}


def model_files(loaded: LoadedModel, dtype: torch.dtype | None) -> Files:
    net = loaded.net
    files = dict(loaded.files)
    config = json.loads(files["config.json"])
    changed = changes(loaded.config, net.config.to_dict())
    changed = {"text_config": changed} if changed and loaded.is_text_part else changed
    changed |= {"architectures": [type(net).__name__]} if loaded.has_new_class else {}
    if not net.can_generate():  # the loader may have set its labels
        labels = {str(i): label for i, label in net.config.id2label.items()}
        changed |= {"id2label": labels, "label2id": net.config.label2id}
        changed |= everywhere(config, {"problem_type": net.config.problem_type})
        changed |= everywhere(config, {"num_labels": len(labels), "_num_labels": len(labels)})
    elif loaded.was_tied and not adapters.is_tied(net):  # or loading would lose one of the two
        untied = {"tie_word_embeddings": False}
        changed = updated(
            changed, untied | ({"text_config": untied} if "text_config" in config else {})
        )
    # The weights are now plain numbers, under the usual file names.
    outdated = ["transformers_weights"] + ["quantization_config"] * loaded.is_quantized
    if any(key in config for key in outdated):
        config = {key: value for key, value in config.items() if key not in outdated}
        files["config.json"] = json.dumps(config, indent=2).encode()
    edit(files, "config.json", changed)
    if dtype:
        types = dict.fromkeys(["dtype", "torch_dtype"], str(dtype).removeprefix("torch."))
        names_one = any(map(config.get, types))
        edit(files, "config.json", everywhere(config, types) | ({} if names_one else types))
    return files


def generation_file(loaded: LoadedModel) -> Files:
    name = "generation_config.json"
    if not loaded.net.can_generate():
        return {}
    files = {name: loaded.files.get(name) or json.dumps(loaded.generation, indent=2).encode()}
    now = loaded.net.generation_config.to_diff_dict()
    if changed := changes(loaded.generation, now):
        edit(files, name, changed | {"_from_model_config": False})
    return files


def new_end(loaded: LoadedModel, tokenizer: Any) -> Settings:
    """llama.cpp stops at the tokenizer's end token, so a turn's new one must become that."""
    net = loaded.net
    if not net.can_generate() or "eos_token" in str(tokenizer.chat_template):
        return {}
    ends = as_ids(net.generation_config.eos_token_id)
    if not ends or ends[0] in as_ids(loaded.generation.get("eos_token_id")):
        return {}
    return {"eos_token": tokenizer.convert_ids_to_tokens(ends[0])}


def tokenizer_files(start: LoadedTokenizer, loaded: LoadedModel, has_its_config: bool) -> Files:
    """A tokenizer that names no class takes it from the config.json that it came with."""
    files, tokenizer = dict(start.files), start.tokenizer
    changed = changes(start.settings, tokenizer_settings(tokenizer) | new_end(loaded, tokenizer))
    config = json.loads(files.get("tokenizer_config.json", "{}"))
    if start.is_chosen_by_name or not (has_its_config or config.get("tokenizer_class")):
        changed["tokenizer_class"] = type(tokenizer).__name__
    if template := changed.pop("chat_template", None):  # programs differ in where they look
        others = ("chat_template.", f"{TEMPLATES}/")
        files = {name: data for name, data in files.items() if not name.startswith(others)}
        files["chat_template.jinja"] = template.encode()
        changed |= {"chat_template": template} if "chat_template" in config else {}
    if "special_tokens_map.json" in files:
        tokens = {name: x for name, x in changed.items() if name.endswith("_token")}
        edit(files, "special_tokens_map.json", tokens)

    added = tokenizer.added_tokens_decoder
    added = {i: added[i].__getstate__() for i in sorted(added.keys() - start.added_ids)}
    if added and "tokenizer.json" in files:
        listed = json.loads(files["tokenizer.json"])["added_tokens"]
        listed += [{"id": i} | token for i, token in added.items()]
        edit(files, "tokenizer.json", {"added_tokens": listed})
    # Beside a tokenizer.model, llama.cpp's converter looks for added tokens only in the config.
    is_read = "added_tokens_decoder" in config or "tokenizer.model" in files
    if added and (is_read or "tokenizer.json" not in files):
        every = tokenizer.added_tokens_decoder.items()
        changed["added_tokens_decoder"] = {str(i): token.__getstate__() for i, token in every}
    edit(files, "tokenizer_config.json", changed)
    return files


def name_left_behind(loaded: LoadedModel, tokenizer: LoadedTokenizer, files: Files) -> None:
    """Each file is named once, however often the run saves."""
    left = tokenizer.left_behind + (loaded.left_behind if "config.json" in files else [])
    if unknown := sorted(set(left) - files.keys()):
        notice(f"not copied into the result, as they may be private: {', '.join(unknown)}")
        for part in (loaded, tokenizer):
            part.left_behind = [name for name in part.left_behind if name not in unknown]


def save_model(
    model: Backbone,
    tokenizer: LoadedTokenizer,
    usage: dict[str, Any],
    folder: Path,
    dtype: torch.dtype | None = None,
    merge: bool = False,
) -> None:
    """As an adapter if it has one, unless that is to `merge`."""
    loaded, files = model.loaded, Files()
    if loaded.adapter_config and not merge:
        adapters.save_adapter(loaded, folder, dtype)
    else:
        files = model_files(loaded, write_weights(loaded, folder, dtype or torch.float32))
    has_its_config = bool(files) and tokenizer.folder == loaded.folder
    files |= generation_file(loaded) | tokenizer_files(tokenizer, loaded, has_its_config)
    name_left_behind(loaded, tokenizer, files)
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    if model.heads is not None:
        write_tensors(folder / HEADS, model.heads.state_dict())
    write_json(folder / USAGE, {"heads": model.heads is not None} | usage | {"format": FORMAT})


def restore_weights(model: Backbone, args: ModelFlags, folder: Path) -> None:
    """Copy back what `save_model` wrote of everything that trains."""
    source = Source.find(args, str(folder))
    if model.loaded.adapter_config:
        stored = adapters.read_weights(source, model.loaded)
    else:  # names on disk can differ from those in memory, so transformers reads them
        net = read_net(args, source, not model.net.can_generate())[0].net
        stored = {adapters.PREFIX + name: x for name, x in net.state_dict().items()}
    for key, tensor in adapters.trained_state(model.net).items():
        tensor.copy_(stored[key])
    if model.heads is not None:
        model.heads.load_state_dict(load_file(folder / HEADS))
