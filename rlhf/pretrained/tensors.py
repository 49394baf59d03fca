"""A whole model's weights: the starting folder's tensors, with those that training changed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf.compat import internals
from rlhf.lora import LoRA, is_linear, is_transposed
from rlhf.messages import UserError, notice
from rlhf.pretrained import adapters
from rlhf.pretrained.files import write_json, write_tensors
from rlhf.pretrained.loaded import LoadedModel, Stored

SHARD_BYTES = 2**32  # the most that saving holds on the host
Named = Iterator[tuple[str, Tensor]]


class NoPlace(Exception):
    """The starting folder has no tensor of this name."""


def stays_fp32(net: Any, name: str) -> bool:
    """Whether the family asks for that, as many do for the router of their experts."""
    patterns = internals.fp32_patterns(net)
    if "e_score_correction_bias" in patterns:  # transformers 5.17 names only the router's bias
        patterns = [*patterns, r"\.gate\.weight"]
    return any(re.search(pattern, name) for pattern in patterns)


def as_on_disk(net: Any, tensors: dict[str, Tensor], stored: Stored) -> Named:
    """Under their stored names, and fused, split or transposed as they are there."""
    prefix = f"{net.base_model_prefix}."  # which a checkpoint may have, or lack
    for key, x in internals.as_stored(net, tensors).items():
        forms = (key, key.removeprefix(prefix), prefix + key)
        yield next((form for form in forms if form in stored), key), x


def by_block(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Tensors that are stored as one lie in one block."""
    blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, x in tensors.items():
        blocks[re.sub(r"(\.\d+\.).*", r"\1", name)][name] = x
    return list(blocks.values())


def values_in_memory(loaded: LoadedModel) -> dict[str, Tensor]:
    """Every weight, with any adapter merged."""
    net = loaded.net
    ignored = internals.unsaved_weights(net)
    values = {name: x for name, x in net.state_dict().items() if name not in ignored}
    for path, layer in net.named_modules():
        if not isinstance(layer, LoRA):
            continue
        is_shared = f"{path}.weight" in loaded.may_be_absent
        is_shared &= layer is not net.get_output_embeddings()
        if is_shared or adapters.is_quantized_weight(layer.weight):
            raise NoPlace(f"{path}.weight")
        values = {name: x for name, x in values.items() if not name.startswith(f"{path}.")}
        values[f"{path}.weight"] = layer.merged_weight().cpu()
        values |= {} if layer.bias is None else {f"{path}.bias": layer.bias.detach()}
    return values


def changed_values(loaded: LoadedModel) -> dict[str, Tensor]:
    """Under an adapter: the weights that may have changed other than by LoRA."""
    net = loaded.net
    values = {}
    for key, x in (loaded.carried_weights | adapters.trained_state(net)).items():
        if ".lora_" not in key:
            values[key.removeprefix(adapters.PREFIX).replace(".base.", ".")] = x
    for name, head in net.named_modules():
        if head is net.get_output_embeddings():  # which may have parted from the embedding
            weight = head.merged_weight() if isinstance(head, LoRA) else head.weight.detach()
            values[f"{name}.weight"] = weight
    return values


def placed_values(loaded: LoadedModel, stored: Stored) -> Named:
    """A weight needs a place in the starting folder, unless it is new, or was tied to another."""
    net = loaded.net
    only_changed = bool(stored and loaded.adapter_config)
    values, seen = changed_values(loaded) if only_changed else values_in_memory(loaded), set()
    apart = {name: values.pop(name) for name in [*values] if name in loaded.may_be_absent}
    for block in by_block(values):
        for key, x in as_on_disk(net, block, stored):
            if stored and key not in stored:
                raise NoPlace(key)
            yield key, x
    # Weights that are tied are written wherever the folder has them, and else only once.
    if only_changed and adapters.is_tied(net):
        seen.add(net.get_input_embeddings().weight.data_ptr())  # the folder has the embedding
    for name, value in apart.items():
        is_repeat = value.data_ptr() in seen
        seen.add(value.data_ptr())
        for key, x in as_on_disk(net, {name: value}, stored):
            if key in stored or not is_repeat:
                yield key, x


def lora_updates(net: Any) -> Iterator[dict[str, Tensor]]:
    """scale·B·A, for one module's layers at a time. Others there, as they may be fused, get 0."""
    head = net.get_output_embeddings()
    for path, module in net.named_modules():
        layers = {name: x for name, x in module.named_children() if x is not head}
        updates = {name: x.update() for name, x in layers.items() if isinstance(x, LoRA)}
        if not updates:
            continue
        for name, x in layers.items():
            if is_linear(x):
                shape = x.weight.shape if is_transposed(x) else (x.out_features, x.in_features)
                updates[name] = torch.zeros(shape, device=x.weight.device)
            quantized_from = getattr(getattr(x, "base", x), "source_cls", None)
            if getattr(quantized_from, "__name__", "") == "Conv1D":  # which is stored transposed
                updates[name] = updates[name].T
        yield {f"{path}.{name}.weight".lstrip("."): x for name, x in updates.items()}


def merged_values(net: Any, stored: Stored) -> Named:
    """Each update goes onto the stored weight, as the one in memory may be rounded or quantized."""
    for updates in lora_updates(net) if stored else []:
        for key, update in as_on_disk(net, updates, stored):
            if key not in stored or stored[key]().shape != update.shape:
                raise NoPlace(key)
            if update.any():
                yield key, stored[key]().float() + update.cpu()


def is_same(x: Tensor, old: Tensor, loaded_as: torch.dtype) -> bool:
    """Whether `x` is the stored tensor still, though loading may have rounded it."""
    if x.shape != old.shape:
        return False
    x, old = x.flatten(), old.flatten()
    parts = (slice(64), slice(None))  # nearly every tensor that has trained differs at its start
    return any(
        all(torch.equal(x[p].cpu(), old[p].to(dtype).to(x.dtype)) for p in parts)
        for dtype in {old.dtype, loaded_as}
    )


class Shards:
    """Writes tensors as they come, in the layout of `save_pretrained`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.waiting: dict[str, Tensor] = {}
        self.numbers: dict[str, int] = {}  # of each tensor's shard
        self.paths: list[Path] = []
        self.size = 0

    def add(self, key: str, x: Tensor, dtype: torch.dtype) -> None:
        if sum(y.nbytes for y in self.waiting.values()) > SHARD_BYTES:
            self.flush()
        self.waiting[key] = x.to("cpu", dtype, copy=True).contiguous()
        self.numbers[key] = len(self.paths)
        self.size += self.waiting[key].nbytes

    def flush(self) -> None:
        self.paths.append(self.folder / f"shard-{len(self.paths)}")
        write_tensors(self.paths[-1], self.waiting, {"format": "pt"})
        self.waiting = {}

    def close(self) -> None:
        """Even one file gets an index, or vLLM takes every *.safetensors there for the model's."""
        self.flush()
        n = len(self.paths)
        names = [f"model-{i + 1:05}-of-{n:05}.safetensors" for i in range(n)]
        names = names if n > 1 else ["model.safetensors"]
        for path, name in zip(self.paths, names, strict=True):
            path.replace(self.folder / name)
        places = {key: names[number] for key, number in sorted(self.numbers.items())}
        index = {"metadata": {"total_size": self.size}, "weight_map": places}
        write_json(self.folder / "model.safetensors.index.json", index)


def write_from(loaded: LoadedModel, stored: Stored, folder: Path, dtype: torch.dtype) -> bool:
    """Returns whether any tensor was written in `dtype`. An unchanged one is never widened."""
    shards, converted = Shards(folder), False

    def add(key: str, x: Tensor, is_changed: bool) -> None:
        nonlocal converted
        converts = x.is_floating_point() and (is_changed or x.itemsize > dtype.itemsize)
        if converts and dtype == torch.float16 and (x.half().isinf() != x.isinf()).any():
            raise OverflowError(key)
        converted |= converts
        shards.add(key, x, dtype if converts and not stays_fp32(loaded.net, key) else x.dtype)

    try:
        for key, x in chain(placed_values(loaded, stored), merged_values(loaded.net, stored)):
            if key not in stored or not is_same(x, stored[key](), loaded.dtype):
                add(key, x, is_changed=True)
        for key in sorted(stored.keys() - shards.numbers.keys() - loaded.dropped):
            add(key, stored[key](), is_changed=False)
    except (NoPlace, OverflowError):
        for path in shards.paths:
            path.unlink()
        raise
    shards.close()
    return converted


@torch.no_grad()
def write_weights(loaded: LoadedModel, folder: Path, dtype: torch.dtype) -> torch.dtype | None:
    """With any adapter merged. Returns the type in which they must now load, if that may be new."""
    stored, start = loaded.tensors(), loaded.name
    while True:
        try:
            if not (stored or loaded.is_quantized):
                notice(f"{start} cannot be read again, so only the weights in memory are saved")
            return dtype if write_from(loaded, stored, folder, dtype) else None
        except OverflowError as error:
            notice(f"{error} is too large for {dtype}, so the model is saved unrounded")
            dtype = torch.float32
        except NoPlace as error:
            if loaded.adapter_config:
                raise UserError(
                    f"cannot merge the adapter, which is saved: {start} has moved or changed, or "
                    f"does not hold {error} as plain numbers. Put it back, and run rlhf.merge."
                ) from None
            stored = {}  # a stale tensor under another name might be loaded in place of ours
