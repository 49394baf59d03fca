"""Where a model's parts lie, and the names by which adapters refer to them."""

import re
from typing import Any

from torch import nn

from rlhf.pretrained.loaded import LoadedModel


def blocks_of(net: Any) -> nn.ModuleList:
    """The language model's layers, not a vision encoder's."""
    text, found = type(net.config.get_text_config()), []
    for owner in net.modules():
        is_text = not hasattr(owner, "config") or type(owner.config) is text
        found += [(is_text, m) for m in owner.children() if isinstance(m, nn.ModuleList)]
    return max(found, key=lambda x: (x[0], sum(p.numel() for p in x[1].parameters())))[1]


def embedding_names(net: Any) -> list[str]:
    """The names of the weights that have a row for each token. Gemma 4 has one for its layers."""
    modules = [net.get_input_embeddings(), net.get_output_embeddings()]
    modules += [m for name, m in net.named_modules() if name.endswith(".embed_tokens_per_layer")]
    weights = [p for m in modules if m is not None for p in getattr(m, "base", m).parameters()]
    names = [*net.named_parameters(remove_duplicate=False)]
    return [name for weight in weights for name, p in names if p is weight]


def has_tower(loaded: LoadedModel) -> bool:
    """Whether its checkpoint's own class also reads images."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as WITH_TOWER

    return bool(loaded.stored_paths) or type(loaded.net.config) in WITH_TOWER


def own_paths(loaded: LoadedModel) -> dict[str, str]:
    """Where the language model's parts lie in other classes, or once lay, and lie here."""
    net = loaded.net
    names = {module: name for name, module in net.named_modules()}
    backbone = names[blocks_of(net)].rpartition(".")[0]
    parts = [name for name, _ in net.get_submodule(backbone).named_children()]
    places = ("model", "model.language_model", "language_model.model")
    paths = {f"{place}.{part}": f"{backbone}.{part}" for place in places for part in parts}
    paths |= {"language_model.lm_head": names.get(net.get_output_embeddings(), "lm_head")}
    return paths | {stored: own for own, stored in loaded.stored_paths.items()}


def moved(name: str, paths: dict[str, str]) -> str:
    """A module's or a weight's name, with its first parts replaced as `paths` says."""
    for old, new in paths.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def stored_name(loaded: LoadedModel, name: str) -> str:
    """Its name in the checkpoint's own class, which is the one that is served."""
    return moved(name, loaded.stored_paths)


def matching(loaded: LoadedModel, patterns: list[str] | str) -> list[str]:
    """Module names as peft matches them: by their last parts, or by one regular expression."""

    def matches(name: str) -> bool:
        if isinstance(patterns, str):
            return bool(re.fullmatch(patterns, name))
        return any(f".{name}".endswith(f".{pattern}") for pattern in patterns)

    return [
        name
        for name, _ in loaded.net.named_modules()
        if matches(name) or matches(stored_name(loaded, name))
    ]


def also_ending_in(loaded: LoadedModel, patterns: list[str], ends: list[str]) -> list[str]:
    """Those that peft does not match. It once took `norm` to mean `input_layernorm` too."""
    names = [name for name, _ in loaded.net.named_modules() if name.endswith(tuple(ends))]
    return sorted(set(names) - set(matching(loaded, patterns)))


def of_language(net: Any, names: list[str]) -> list[str]:
    """Without those in a tower for images or sound, which no text reaches."""
    text, towers = type(net.config.get_text_config()), []
    for name, part in net.named_modules():
        is_model = hasattr(part, "base_model")
        if is_model and all(type(getattr(m, "config", None)) is not text for m in part.modules()):
            towers.append(f"{name}.")
    return [name for name in names if not f"{name}.".startswith(tuple(towers))]
