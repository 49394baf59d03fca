"""What can be known of a model without its weights: where it is, its config and its tokenizer."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from rlhf.compat.internals import has_class_for
from rlhf.compat.old_runs import upgrade, upgrade_usage
from rlhf.flags.groups import ModelFlags
from rlhf.messages import UserError, first_line
from rlhf.pretrained.files import HEADS, USAGE, folder_of, read_json
from rlhf.pretrained.loaded import LoadedTokenizer

FORMAT = 2  # of everything that a run stores
NO_LIMIT = 2**31


def read_record(path: Path | str) -> dict[str, Any]:
    """One of the JSON files that a run writes."""
    try:
        return dict(read_json(path))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or delete it.") from None


def as_ids(eos: int | list[int] | None) -> list[int]:
    """A generation config gives its end tokens in any of these forms."""
    return [i for i in (eos if isinstance(eos, list) else [eos]) if i is not None]


def check_format(stored: dict[str, Any], where: Path | str) -> None:
    if stored.get("format", FORMAT) > FORMAT:
        raise UserError(f"{where} has format {stored['format']}. Open it with a newer plain-rlhf.")


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn a library's failure to load into one line."""
    from safetensors import SafetensorError

    try:
        yield
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "PytorchStream|magic number", str(error)
        ):
            raise
        raise UserError(
            f"cannot load {what}: its weights are a pickle of more than tensors, which could run "
            "code, or are damaged. Save it again with save_pretrained, as safetensors."
        ) from None
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        remedy = "Check that its files are whole, and that this version of transformers reads them."
        if "trust_remote_code" in str(error):
            remedy = "If you trust its code, add --trust_remote_code."
        elif isinstance(error, ImportError):
            remedy = "Install that package, or give a model that does not need it."
        elif isinstance(error, OSError) or "repo id" in str(error).lower():
            remedy = "Check the name or folder and, for the hub, the connection and your login."
        raise UserError(f"cannot load {what}: {first_line(error)}. {remedy}") from None


@dataclass
class Source:
    name: str  # as the user gave it
    base: str  # the model with the whole weights
    adapter: str | None
    common: dict[str, Any]  # for every from_pretrained
    revisions: dict[str, str | None]  # of the base and the adapter, by name
    # `resolve` fills these in.
    own_tokenizer: LoadedTokenizer = field(init=False, repr=False, compare=False)
    positions: int = NO_LIMIT

    @staticmethod
    def find(
        args: ModelFlags, name: str, adapter: str | None = None, revision: str | None = None
    ) -> "Source":
        options = {"cache_dir": args.cache_dir, "trust_remote_code": args.trust_remote_code}
        for given in filter(None, (name, adapter)):
            is_local = given.startswith((".", "~")) or Path(given).is_absolute()
            if is_local and not Path(given).is_dir():
                raise UserError(f"there is no model folder {given}. Give a folder or a hub name.")
        if revision and Path(name).is_dir():
            raise UserError(f"{name} is a folder, which has no revisions. Drop --revision.")
        source = Source(name, name, adapter, options, {name: revision})
        if source.file("adapter_config.json", name):
            if adapter:
                raise UserError(f"{name} is already an adapter. Drop --peft_path.")
            source.adapter = name
        if source.adapter is None:
            return source
        if not (path := source.file("adapter_config.json")):
            raise UserError(
                f"{adapter} has no adapter_config.json. Give an adapter as --peft_path."
            )
        with loading(f"the adapter {source.adapter}"):
            config = read_json(path)
        trained_on: str = config.get("base_model_name_or_path") or ""
        if not (adapter or trained_on):
            raise UserError(f"{name} names no base model. Give that, and this as --peft_path.")
        source.base = name if adapter else trained_on
        if source.base == trained_on and not source.revisions.get(trained_on):
            source.revisions[source.base] = config.get("revision")  # peft stores the base's here
        return source

    @staticmethod
    def of(args: ModelFlags) -> "Source":
        """That of the model which the flags name. Resolved flags have found it already."""
        if args.source and args.source.name == args.model_name_or_path:
            return args.source
        return Source.find(args, args.model_name_or_path, args.peft_path, args.revision)

    def folder(self, name: str | None = None, weights: bool = False) -> Path:
        """Where its files are. A hub model's `weights` are downloaded only when asked for."""
        name = name or self.adapter or self.base
        return folder_of(name, self.revisions.get(name), self.common["cache_dir"], weights)

    def file(self, filename: str, where: str | None = None) -> str | None:
        """The path of one of its files, or None if there is none."""
        if (path := self.folder(where) / filename).is_file():
            return str(path)
        is_on_hub = not Path(where or self.adapter or self.base).is_dir()
        if filename == HEADS and is_on_hub and self.usage().get("heads"):
            raise UserError(f"the heads of {self.name} are not in the cache. Connect to the hub.")
        return None

    def usage(self) -> dict[str, Any]:
        usage = read_record(path) if (path := self.file(USAGE)) else {}
        check_format(usage, self.name)
        return usage

    def run_record(self) -> dict[str, Any]:
        """That of the run which made it, as a checkpoint has it."""
        if path := self.file("state.json"):
            return upgrade(read_record(path))
        return upgrade({"settings": read_record(path) if (path := self.file("args.json")) else {}})

    def sampling(self) -> dict[str, Any]:
        """The flags with which its run sampled, and which `sample.py` therefore takes on."""
        if not (usage := self.usage()):
            return {}
        return upgrade_usage(usage, self.run_record()["settings"])["sampling"]

    def ilql_flags(self) -> dict[str, Any]:
        """The flags that describe its saved ILQL heads, or {} if it has none."""
        if not (path := self.file(HEADS)):
            return {}
        with loading(path), safe_open(path, "pt") as file:
            if "v.out.weight" not in (names := file.keys()):
                return {}
            width = file.get_slice("v.inner.weight").get_shape()[0]
        flags = {"head_width": width, "two_qs": "q.1.out.weight" in names}
        flags["shared_q_head"] = "q.0.scale" in names
        if flags["shared_q_head"]:
            flags["dueling"] = "q.0.mean" not in names
        # In older runs, `dueling` also turned this on.
        flags["entropy_scaling"] = self.usage().get("entropy_scaling", flags.get("dueling", False))
        return flags

    def end_ids(self) -> list[int]:
        """The tokens at which its generation config stops."""
        name = "generation_config.json"
        path = self.file(name) or self.file(name, self.base)
        return as_ids(read_record(path).get("eos_token_id")) if path else []

    def config(self) -> Any:
        from transformers import AutoConfig

        with loading(f"the model {self.base}"):
            return AutoConfig.from_pretrained(self.folder(self.base), **self.common)

    def tokenizer(self, name: str | None = None) -> Any:
        return self.load_tokenizer(name).tokenizer

    def load_tokenizer(self, name: str | None = None) -> LoadedTokenizer:
        """The one that `AutoTokenizer` gives for this name, read from the folder that we found."""
        from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

        name = name or (self.adapter if self.file("tokenizer_config.json") else None) or self.base
        folder = self.folder(name)
        with loading(f"the tokenizer of {name}"):
            tokenizer = by_folder = AutoTokenizer.from_pretrained(folder, **self.common)
            if not (Path(name).is_dir() or type(tokenizer) is TokenizersBackend):
                config = PreTrainedConfig()
                with suppress(OSError, ValueError):  # a tokenizer may come without a model
                    config = AutoConfig.from_pretrained(folder, **self.common)
                config.name_or_path = name
                tokenizer = AutoTokenizer.from_pretrained(folder, config=config, **self.common)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"{name} holds no tokenizer. Give --tokenizer_name_or_path.")
        return LoadedTokenizer(tokenizer, folder, type(tokenizer) is not type(by_folder))


def position_limit(config: Any, tokenizer: Any) -> int:
    config = config.get_text_config()
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    limit = next((n for name in names if (n := getattr(config, name, None) or 0) > 0), NO_LIMIT)
    if not tokenizer.cls_token:
        return limit
    return min(limit - position_offset(config), tokenizer.model_max_length)


def position_offset(config: Any) -> int:
    """RoBERTa and its kin number their positions from after the pad id, and no config says so."""
    from transformers import AutoModel

    if not has_class_for(AutoModel, config):
        return 0
    with torch.device("meta"):
        embeddings = getattr(AutoModel.from_config(config), "embeddings", None)
    pad_id = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if pad_id is None else pad_id + 1
