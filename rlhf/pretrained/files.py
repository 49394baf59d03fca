"""A model's files: which are which, and where they are on this machine."""

import functools
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from rlhf.messages import UserError, first_line, notice

USAGE = "rlhf.json"  # beside a saved model: how it is prompted, stopped or read as a reward model
HEADS, ADAPTER = "heads.safetensors", "adapter_model.safetensors"
TEMPLATES = "additional_chat_templates"
# The forms of weights that transformers reads, in its order of preference.
WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]
WEIGHTS += ["pytorch_model.bin", "pytorch_model.bin.index.json"]
# Whatever training outdates, and whatever is no part of a model and may be private.
NOT_INHERITED = re.compile(
    r"\..*|README\.md|(adapter_config|rlhf|args|state|trainer_state|.*results)\.json|wandb.*"
    r"|.*\.(index\.json|safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx\w*|gguf|tflite|mlmodel|nemo)"
    r"|.*\.(np[yz]|pkl|jsonl|[ct]sv|parquet|arrow|xlsx|gz|zip|tar|log|out|html|ipynb|sh|toml|yours)"
    r"|.*\.(png|jpe?g|gif|svg|pdf|mp[34]|wav)|.*\.tfevents\..*",
    re.IGNORECASE,
)


def read_json(path: Path | str) -> Any:
    return json.loads(Path(path).read_text(encoding="utf-8"))


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """With the permissions of any new file. safetensors would let only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    if path.stat().st_mode != mode:  # some network file systems refuse any chmod
        path.chmod(mode)


def is_inherited(name: str) -> bool:
    """Whether a result takes over this file of the model that it started from."""
    folder, _, own = name.rpartition("/")
    return folder in ("", TEMPLATES) and not NOT_INHERITED.fullmatch(own)


def named_weights(folder: Path) -> str:
    """The file or index that the config names in place of the usual ones, or ""."""
    with suppress(OSError, ValueError):  # loading the config reports that
        return read_json(folder / "config.json").get("transformers_weights") or ""
    return ""


def weight_files(folder: Path, names: list[str]) -> list[str]:
    """Those that transformers reads, of a model that has these files. An index must be at hand."""
    first = named_weights(folder) or next((name for name in WEIGHTS if name in names), "")
    if first.endswith(".json"):
        return sorted(set(read_json(folder / first)["weight_map"].values()))
    return [first] if first else []


@functools.cache
def resolve(name: str, revision: str | None, cache_dir: str | None) -> tuple[Path, list[str]]:
    """A hub model's folder in the cache, and the weights that may have yet to be downloaded.

    The hub is asked once. Offline, or without a login, the cached copy is used.
    """
    import huggingface_hub as hub

    own = (USAGE, HEADS, ADAPTER, "adapter_config.json")
    options = {"revision": revision, "cache_dir": cache_dir}
    try:
        info = hub.model_info(name, revision=revision, timeout=10)
        names = [file.rfilename for file in info.siblings or []]
        small = [
            file
            for file in names
            if is_inherited(file) or file in own or file.endswith(".index.json")
        ]
        folder = download(name, small, revision, cache_dir)
        return folder, weight_files(folder, names)
    except Exception as error:  # those of the hub's HTTP library share no base with the others
        for marker in ("config.json", "adapter_config.json", "tokenizer_config.json"):
            if isinstance(path := hub.try_to_load_from_cache(name, marker, **options), str):
                if not hub.is_offline_mode():
                    notice(f"using only what the cache has of {name}: {first_line(error)}")
                return Path(path).parent, []
        raise cannot_download(name, error) from None


def download(name: str, files: list[str], revision: str | None, cache_dir: str | None) -> Path:
    import huggingface_hub as hub

    return Path(
        hub.snapshot_download(name, revision=revision, cache_dir=cache_dir, allow_patterns=files)
    )


def cannot_download(name: str, error: Exception) -> UserError:
    return UserError(
        f"cannot load the model {name}: {first_line(error)}. Check the name or folder and, for "
        "the hub, the connection and your login."
    )


def folder_of(name: str, revision: str | None, cache_dir: str | None, weights: bool) -> Path:
    """Of a local or a hub model. The latter's `weights` are downloaded only when asked for."""
    if Path(name).is_dir():
        return Path(name)
    folder, large = resolve(name, revision, cache_dir)
    if weights and not all((folder / file).exists() for file in large):
        try:
            download(name, large, folder.name, cache_dir)  # the folder is named for its commit
        except Exception as error:
            raise cannot_download(name, error) from None
    return folder
