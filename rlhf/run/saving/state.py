"""The state of anything that a run keeps, as a safetensors file. Nothing is pickled."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.compat.old_runs import format_1_optimizer
from rlhf.messages import UserError
from rlhf.model import Backbone
from rlhf.pretrained.files import write_tensors

LONGEST_HEADER = 2**24  # safetensors limits its header, so a longer state is stored as a tensor


def encode(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """A state as JSON. Its tensors move into `tensors`, and a tag stands in for each."""
    if isinstance(value, Tensor):
        tensors[key] = value.detach()
        return {"$tensor": key, "cpu": value.is_cpu}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":  # of numbers
        return {"$array": encode(torch.from_numpy(value.copy()), key, tensors)}
    if isinstance(value, Counter):
        return {"$dict": encode(list(value.items()), key, tensors), "counter": True}
    if isinstance(value, dict) and all(isinstance(k, str) and k[:1] != "$" for k in value):
        return {k: encode(x, f"{key}:{k}", tensors) for k, x in value.items()}
    if isinstance(value, dict):
        return {"$dict": encode(list(value.items()), key, tensors)}
    if isinstance(value, list | tuple):
        items = [encode(x, f"{key}:{i}", tensors) for i, x in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(
        f"a checkpoint cannot hold {key.replace(':', '.')}, a {type(value).__name__}. Give its "
        "owner a state_dict and a load_state_dict of tensors, numbers, strings, lists and dicts."
    )


def decode(value: Any, read: Callable[[str], Tensor], device: Any = "cpu") -> Any:
    match value:
        case {"$tensor": key}:  # a copy, which frees it from the file
            return read(key).to("cpu" if value.get("cpu") else device, copy=True)
        case {"$array": inner}:
            return decode(inner, read).numpy()
        case {"$dict": items}:
            entries = dict(decode(items, read, device))
            return Counter(entries) if value.get("counter") else entries
        case {"$tuple": items}:
            return tuple(decode(items, read, device))
        case dict():
            return {k: decode(x, read, device) for k, x in value.items()}
        case list():
            return [decode(x, read, device) for x in value]
    return value


def write_state(state: Any, name: str, path: Path) -> None:
    tensors: dict[str, Tensor] = {}
    header, seen = json.dumps(encode(state, name, tensors)), set()
    for key, x in tensors.items():  # safetensors refuses tensors that share their memory
        address = x.untyped_storage().data_ptr()
        tensors[key] = (x.clone() if address in seen else x).contiguous()
        seen.add(address)
    if len(header) > LONGEST_HEADER:
        tensors["$header"] = torch.frombuffer(bytearray(header.encode()), dtype=torch.uint8)
        header = ""
    write_tensors(path, tensors, {"state": header})


def read_header(file: Any) -> Any:
    """Of an open file from `write_state`: the state, still to be decoded."""
    if header := (file.metadata() or {}).get("state"):
        return json.loads(header)
    if header == "":
        return json.loads(file.get_tensor("$header").numpy().tobytes())
    return format_1_optimizer(file.keys())


def state_of(thing: Any) -> Any:
    if isinstance(thing, Backbone) and any(p.requires_grad for p in thing.parameters()):
        heads = thing.heads.state_dict(prefix="heads.") if thing.heads is not None else {}
        # Its frozen weights are in the model that it was loaded from.
        trained = {name: p for name, p in thing.named_parameters() if p.requires_grad}
        return trained | heads | dict(thing.named_buffers(recurse=False))
    if hasattr(thing, "state_dict"):
        return thing.state_dict()
    if isinstance(thing, Tensor | dict | list):
        return thing
    if hasattr(thing, "__setstate__"):  # as a random generator has
        if (state := thing.__getstate__()) is not None:
            return state
    elif hasattr(thing, "__dict__") and (vars(thing) or not callable(thing)):
        return vars(thing)
    raise UserError(
        f"a {type(thing).__name__} cannot be restored in place. Give run.keep a dict that holds it."
    )


def refilled(old: Any, new: Any, taken: set[int]) -> Any:
    """Copy `new` into `old` where possible, so that the script's own references to it stay valid.

    `taken` has the addresses that are not to be written to, or not again.
    """
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        address = old.untyped_storage().data_ptr()
        if address in taken or (old.shape, old.dtype) != (new.shape, new.dtype):
            return new
        taken.add(address)
        return old.copy_(new)
    alike = any(isinstance(old, kind) and isinstance(new, kind) for kind in (dict, list, tuple))
    if id(old) in taken or not alike:
        return new
    taken.add(id(old))
    if isinstance(old, dict):
        entries = {key: refilled(old.get(key), x, taken) for key, x in new.items()}
        old.clear()
        old.update(entries)
        return old
    items = [refilled(a, b, taken) for a, b in zip(old, new, strict=False)] + list(new[len(old) :])
    if isinstance(old, tuple):
        return tuple(items)
    old[:] = items
    return old


@torch.no_grad()
def load_into(thing: Any, state: Any, taken: set[int] | None = None) -> None:
    if isinstance(thing, Backbone):
        state = dict(thing.named_buffers(recurse=False)) | state  # an older critic has no offset
        for name, x in state_of(thing).items():
            x.copy_(state[name])
    elif hasattr(thing, "state_dict"):
        thing.load_state_dict(state)
    elif isinstance(thing, Tensor):
        thing.copy_(state)
    elif isinstance(thing, dict | list):
        refilled(thing, state, taken or set())
    elif hasattr(thing, "__setstate__"):
        thing.__setstate__(state)
    else:
        fields = {name: getattr(thing, name, None) for name in state}
        vars(thing).update(refilled(fields, state, taken or set()))
