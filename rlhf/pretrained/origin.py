"""What a model and a tokenizer were as they loaded, so that saving can write only what changed."""

import copy
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from rlhf.pretrained.files import TEMPLATES, is_inherited, read_json, weight_files
from rlhf.pretrained.written import RECORD, written_in

LARGEST = 2**27  # bytes of a file that is neither weights nor data
OF_TOKENIZER = re.compile(
    r"tokeniz.*|vocab.*|merges\.txt|(tekken|special_tokens_map|added_tokens)\.json"
    rf"|.*\.(model|tiktoken|spm|codes)|chat_template\..*|{TEMPLATES}/.*"
)
Stored = dict[str, Callable[[], Tensor]]  # each tensor's name on disk, and how to read it


def inherited_files(folder: Path, of_tokenizer: bool) -> dict[str, bytes]:
    """Read now, as they may be gone by the end. Of a run's folder, only what the run wrote."""
    own = written_in(folder) if (folder / RECORD).exists() else None
    files = {}
    for path in [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]:
        name = path.relative_to(folder).as_posix()
        is_wanted = is_inherited(name) and bool(OF_TOKENIZER.fullmatch(name)) == of_tokenizer
        is_wanted &= of_tokenizer or not own or name in own
        if is_wanted and path.is_file() and path.stat().st_size < LARGEST:
            files[name] = path.read_bytes()
    return files


def changes(then: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The entries that differ, and of a nested dict only its own that do."""
    found = {}
    for key, value in now.items():
        if value != then.get(key):
            is_nested = isinstance(value, dict) and key.endswith("_config") and key in then
            found[key] = changes(then[key], value) if is_nested else value
    return found


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """Under their names in tokenizer_config.json."""
    settings = {name: getattr(tokenizer, name) for name in ("chat_template", "model_max_length")}
    named = {name: x for name, x in tokenizer.special_tokens_map.items() if isinstance(x, str)}
    return copy.deepcopy(settings) | named


class TokenizerOrigin:
    def __init__(self, tokenizer: Any, folder: Path) -> None:
        self.files = inherited_files(folder, of_tokenizer=True)
        self.settings = tokenizer_settings(tokenizer)
        self.added_ids = set(tokenizer.added_tokens_decoder)


class ModelOrigin:
    def __init__(self, net: Any, folder: Path, stored_config: Any, report: dict[str, Any]) -> None:
        """`report` is that of `from_pretrained`, on the weights that it lacked or left."""
        self.folder = folder
        tied = getattr(net, "all_tied_weights_keys", None) or {}
        self.may_be_absent = {*report["missing_keys"], *tied, *tied.values()}
        head = getattr(net.get_output_embeddings(), "weight", None)
        self.was_tied = head is net.get_input_embeddings().weight
        # A language model that becomes a classifier loses its old head.
        named = stored_config.architectures
        self.has_new_class = not net.can_generate() and named != [type(net).__name__]
        self.dropped = set(report["unexpected_keys"] if self.has_new_class else ())
        self.files = inherited_files(folder, of_tokenizer=False)
        self.config = net.config.to_dict()
        self.generation = net.generation_config.to_diff_dict() if net.can_generate() else {}
        # transformers loads some models that also read images without their vision tower.
        self.is_text_part = type(net.config) is not type(stored_config)
        self.is_quantized = bool(getattr(stored_config, "quantization_config", None))
        self.marks = self.weight_marks()

    def weight_marks(self) -> dict[Path, tuple[int, int]]:
        """The size and time of each file of weights."""
        names = weight_files(sorted(path.name for path in self.folder.glob("*")))
        if whole := [name for name in names if name.count(".") == 1 and "-" not in name]:
            names = whole
        elif index := next((name for name in names if name.endswith(".json")), None):
            names = sorted(set(read_json(self.folder / index)["weight_map"].values()))
        stats = {path: path.stat() for name in names if (path := self.folder / name).exists()}
        return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}

    def tensors(self) -> Stored:
        """Those of the starting folder. If it no longer holds them as numbers, none."""
        from transformers.modeling_utils import load_state_dict

        stored: Stored = {}
        if self.is_quantized or self.weight_marks() != self.marks:
            return stored
        for path in self.marks:
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    stored |= {key: partial(read_tensor, path, key) for key in file.keys()}  # noqa: SIM118
            else:
                mapped = load_state_dict(str(path))
                stored |= {key: partial(mapped.__getitem__, key) for key in mapped}
        return stored


def read_tensor(path: Path, key: str) -> Tensor:
    """The file is opened for each, so that what has been read does not stay in memory."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)
