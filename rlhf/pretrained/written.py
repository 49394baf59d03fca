"""Which files a run has written. Only those may be removed, and none of them is training data."""

import re
from contextlib import suppress
from pathlib import Path

from rlhf.pretrained.files import USAGE, read_json, write_json

RECORD = ".written"
MARKERS = ("config.json", "adapter_config.json")  # without one of these, nothing opens as a model
LOGS = ("args.json", "metrics.jsonl", "samples.jsonl", "rollouts.jsonl")
TRACKERS = ("wandb", "wandb-id.txt", "tensorboard")
MODEL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|heads\.safetensors|rlhf\.json"
    r"|(adapter_|generation_|(video_)?(pre)?processor_|(audio_)?tokenizer_)?config\.json"
    r"|tokenizer\.(json|model)|chat_template\.(jinja|json)|additional_chat_templates"
)


def results_in(folder: Path) -> set[str]:
    """The names there that a run gives to its model and logs, whoever has written them."""
    return {p.name for p in folder.iterdir() if p.name in LOGS or MODEL_FILE.fullmatch(p.name)}


def has_settings(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return all(name in read_json(folder / "args.json") for name in ("versions", "save_steps"))
    return False


def written_in(folder: Path) -> set[str]:
    holds_run = has_settings(folder) or (folder / USAGE).exists()
    if not (holds_run or any(map(is_checkpoint, folder.glob("checkpoint-*")))):
        return set()  # `rm *` leaves the record behind
    with suppress(OSError, ValueError):
        return set(read_json(folder / RECORD))
    return results_in(folder) if has_settings(folder) else set()  # a run from before the record


def record_written(folder: Path, names: set[str]) -> None:
    write_json(partial := folder / f"{RECORD}.partial", sorted(names))
    partial.replace(folder / RECORD)


def add_written(folder: Path, *names: str) -> None:
    """Call it before writing them."""
    record_written(folder, written_in(folder) | set(names))


def is_checkpoint(folder: Path) -> bool:
    """Whether a run made it. A damaged one still has one of these files."""
    own = ("state.json", USAGE, "optimizer-0.safetensors")
    return folder.name.startswith("checkpoint-") and any((folder / name).exists() for name in own)


def is_run_output(path: Path) -> bool:
    if any(p.name in TRACKERS and has_settings(p.parent) for p in (path, *path.parents)):
        return True
    may_be = (path.parent / RECORD).exists() or path.name in LOGS or MODEL_FILE.fullmatch(path.name)
    return is_checkpoint(path.parent) or bool(may_be and path.name in written_in(path.parent))
