"""Reading a checkpoint back into the things that a script keeps."""

import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from rlhf.messages import UserError, first_line, notice
from rlhf.rollout import RewardScale
from rlhf.run.optimizer import local_part, parameters_of
from rlhf.run.saving.state import decode, load_into, read_header


def advance(schedule: LRScheduler, steps: int) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch expects an optimizer step first
        for _ in range(steps):
            schedule.step()


def cannot_restore(name: str, checkpoint: Path, error: Exception) -> UserError:
    return UserError(
        f"cannot restore {name} from {checkpoint}: {first_line(error)}. "
        "Resume with the script that saved it, or give another --output_dir."
    )


def restore(
    things: dict[str, Any],
    checkpoint: Path,
    record: dict[str, Any],
    names: dict[Any, str],  # of the run's weights
    device: torch.device,
) -> None:
    # Schedules come last, as they set the learning rates of their optimizers.
    for name, thing in sorted(things.items(), key=lambda x: isinstance(x[1], LRScheduler)):
        files = sorted(checkpoint.glob(f"{name}-*.safetensors"))
        try:
            if name in record.get("unsaved", ()):
                notice(f"{checkpoint} was saved without {name}, which starts afresh")
            elif files and isinstance(thing, Optimizer):
                restore_optimizer(thing, files, names, device)
            elif files:
                restore_other(thing, files[0], names, device)
            elif name in record.get("kept", ()):  # format 1 held attributes in state.json
                vars(thing).update(record["kept"][name])
            elif isinstance(thing, LRScheduler):  # older formats may have no schedule
                advance(thing, record["step"])
            elif not isinstance(thing, GradScaler | RewardScale):  # nor these
                raise ValueError("it was not kept then")
        except (KeyError, ValueError, RuntimeError) as error:
            raise cannot_restore(name, checkpoint, error) from None


def restore_other(thing: Any, path: Path, names: dict[Any, str], device: Any) -> None:
    # A module is filled in place, so its state need not take up room on the device.
    device = "cpu" if isinstance(thing, nn.Module) else device
    with safe_open(path, "pt") as file:
        state = decode(read_header(file), file.get_tensor, device)
    if state or not isinstance(thing, GradScaler):  # a scaler that was off has no state
        load_into(thing, state, {p.untyped_storage().data_ptr() for p in names})
    if isinstance(thing, LambdaLR):  # recompute the learning rate: the run may now be longer
        thing.last_epoch -= 1
        advance(thing, 1)


def restore_optimizer(
    optimizer: Optimizer, files: list[Path], names: dict[Any, str], device: Any
) -> None:
    """Take from every rank's file whatever belongs to this rank."""
    local, state = local_part(optimizer), {}
    own = {names[p]: index for index, p in enumerate(parameters_of(local))}
    for path in files:
        with safe_open(path, "pt") as file:
            stored = read_header(file)
            if stored["type"] != type(local).__name__:
                raise ValueError(f"it was {stored['type']}, and is now {type(local).__name__}")
            for name in stored["state"].keys() & own.keys():
                state[own[name]] = decode(stored["state"][name], file.get_tensor, device)
            groups = decode(stored["groups"], file.get_tensor, device)
    if groups and len(groups) != len(optimizer.param_groups):
        raise ValueError("it had other parameter groups")
    for group, old in zip(optimizer.param_groups, groups or [], strict=False):
        group.update(old)
    local.load_state_dict(local.state_dict() | {"state": state})
