"""A model and a tokenizer, with what they were as they loaded. Saving writes only the changes."""

import copy
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from rlhf.compat import internals
from rlhf.pretrained.files import TEMPLATES, is_inherited, weight_files
from rlhf.pretrained.written import written_in

# The standard names of a model's files. Any other file of a local folder may be private.
STANDARD = re.compile(
    r"(generation_|tokenizer_|quantiz(e|ation)_|((audio|image|video)_)?(pre)?processor_)?config\.json"
    r"|(params|tokenizer|vocab|tekken|special_tokens_map|added_tokens|chat_template)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|tiktoken)\.model(\.v\d\w*)?"
    rf"|(chat_template|{TEMPLATES}/.*)\.jinja"
    r"|.*(LICEN[CS]E|NOTICE|USE_POLICY).*|(?i:(licen[cs]e|notice)(\.md|\.txt)?)"
)
OF_TOKENIZER = re.compile(
    r"tokeniz.*|vocab.*|merges\.txt|(tekken|special_tokens_map|added_tokens)\.json"
    rf"|.*\.(model|tiktoken|spm|codes)|chat_template\..*|{TEMPLATES}/.*"
)
MODULE = re.compile(r'(\w+)\.\w*[A-Z]\w*"|from \.(?: import )?(\w+)')  # in `auto_map`, or imported
Stored = dict[str, Callable[[], Tensor]]  # each tensor's name on disk, and how to read it


def inherited(folder: Path, named: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """The files that a result takes over, and those that it leaves, as results get uploaded.

    A model's own came from the hub or a run, have a standard name or one of those `named`, or are
    code that such a file refers to.
    """
    paths = sorted([*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")])
    names = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    names = [name for name in names if is_inherited(name)]
    if folder.parent.name == "snapshots":  # the hub's cache
        return names, []
    downloads = folder.glob(".cache/huggingface/download/*.metadata")
    known = {*named, *written_in(folder), *(path.stem for path in downloads)}
    own = [name for name in names if name in known or STANDARD.fullmatch(name)]
    for name in own:  # the list grows as imports are followed
        if name.endswith(("config.json", ".py")):
            found = MODULE.findall((folder / name).read_text("utf-8", "replace"))
            own += {f"{''.join(module)}.py" for module in found} & set(names) - set(own)
    return own, [name for name in names if name not in own]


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


class LoadedTokenizer:
    def __init__(self, tokenizer: Any, folder: Path, is_chosen_by_name: bool) -> None:
        """transformers overrides the tokenizer class of a few models, by their names on the hub."""
        self.tokenizer, self.folder, self.is_chosen_by_name = tokenizer, folder, is_chosen_by_name
        named = tokenizer.vocab_files_names.values()
        own, left = inherited(folder, named)
        self.left_behind = list(filter(OF_TOKENIZER.fullmatch, left))
        own = [name for name in own if name in named or OF_TOKENIZER.fullmatch(name)]
        self.files = {name: (folder / name).read_bytes() for name in own}
        self.settings = tokenizer_settings(tokenizer)
        self.added_ids = set(tokenizer.added_tokens_decoder)


class LoadedModel:
    """A transformers model, where it came from, and its adapter. It is `Backbone.loaded`."""

    def __init__(
        self,
        net: Any,
        name: str,
        revision: str | None,
        folder: Path,
        stored_config: Any,
        report: dict[str, Any],
    ) -> None:
        """`report` is that of `from_pretrained`, on the weights that it lacked or left."""
        self.net, self.name, self.revision, self.folder = net, name, revision, folder
        self.adapter_config: dict[str, Any] = {}  # empty if it has no adapter
        self.carried_weights: dict[str, Tensor] = {}  # frozen, but saved with the adapter
        self.stored_paths: dict[str, str] = {}  # its parts' names in the checkpoint's own class
        self.may_be_absent = {*report["missing_keys"], *internals.tied_weights(net)}
        head = getattr(net.get_output_embeddings(), "weight", None)
        self.was_tied = head is net.get_input_embeddings().weight
        # A language model that becomes a classifier loses its old head, and so does the reverse.
        named = stored_config.architectures or []
        was_classifier = any(name.endswith("Classification") for name in named)
        self.has_new_class = was_classifier if net.can_generate() else named != [type(net).__name__]
        self.dropped = set(report["unexpected_keys"] if self.has_new_class else ())
        own, self.left_behind = inherited(folder)
        own = [name for name in own if not OF_TOKENIZER.fullmatch(name)]
        self.files = {name: (folder / name).read_bytes() for name in own}  # they may go
        self.vocabulary = len(net.get_input_embeddings().weight)
        self.dtype = net.dtype
        self.config = net.config.to_dict()
        self.generation = net.generation_config.to_diff_dict() if net.can_generate() else {}
        # transformers loads some models that also read images without their vision encoder.
        self.is_text_part = type(net.config) is not type(stored_config)
        self.is_quantized = bool(getattr(stored_config, "quantization_config", None))
        self.marks = self.weight_marks()

    def weight_marks(self) -> dict[Path, tuple[int, int]]:
        """The size and time of each file of weights."""
        names = weight_files(self.folder, [path.name for path in self.folder.glob("*")])
        stats = {path: path.stat() for name in names if (path := self.folder / name).exists()}
        return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}

    def tensors(self) -> Stored:
        """Those of the starting folder. If it no longer holds them as numbers, none."""
        stored: Stored = {}
        if self.is_quantized or self.weight_marks() != self.marks:
            return stored
        for path in self.marks:
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    stored |= {key: partial(read_tensor, path, key) for key in file.keys()}  # noqa: SIM118
            else:
                mapped = internals.read_pickled_weights(path)
                stored |= {key: partial(mapped.__getitem__, key) for key in mapped}
        return stored


def read_tensor(path: Path, key: str) -> Tensor:
    """The file is opened for each, so that what has been read does not stay in memory."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)
