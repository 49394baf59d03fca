"""Where rows come from: files, a data set of the `datasets` library, or a Python function."""

import functools
import glob
import hashlib
import importlib.util
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.data import formats
from rlhf.data.turns import SPELLINGS
from rlhf.flags.base import Function, RowSource, require
from rlhf.flags.rewards import ScoringFlags
from rlhf.messages import UserError, first_line, notice
from rlhf.pretrained.written import is_run_output

IsKnown = Callable[[str], bool]
KINDS = ", ".join(formats.SUFFIXES)
HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")


@dataclass
class Rows:
    name: str
    read: Callable[[], Iterator[tuple[str, Any]]]  # (place, row), from the start each time
    digest: Callable[[], str]  # changes whenever the rows do
    paths: list[Path] = field(default_factory=list)  # if our own readers read them
    can_pickle: bool = True  # rows from Python may hold any object


def from_files(
    pattern: RowSource, is_known: IsKnown, held_out: bool = False, encoding: str | None = None
) -> Rows:
    """A file, a glob, or a folder searched recursively; or a split of a `save_to_disk` folder.

    FILE.py:NAME is a function that returns the rows.
    """
    if not isinstance(pattern, str):
        train, held = from_python(pattern)
        return held if held_out and held else train
    if pattern.rpartition(":")[0].endswith(".py"):
        return from_list(pattern, list(load_function(pattern, "the data")()))
    root = Path(pattern).expanduser()
    if is_saved_dataset(root):
        train, held = from_dataset(str(root), None, None, is_known)
        return held if held_out and held else train
    matches = [root] if root.exists() else map(Path, glob.glob(str(root), recursive=True))
    paths = []
    for match in sorted(matches):
        inside = sorted(match.rglob("*")) if match.is_dir() else []
        shown = [p for p in inside if not any(n[0] == "." for n in p.relative_to(match).parts)]
        files = [p for p in shown if p.is_file()] if match.is_dir() else [match]
        # A run's files are no data, unless the pattern ends in their very name.
        files = [p for p in files if p.name == root.name or not is_run_output(p)]
        data = [p for p in files if formats.suffix_of(p) in formats.SUFFIXES or p == root]
        if others := [p.name for p in files if p not in data]:
            notice(f"not read, as their type is unknown: {', '.join(others[:5])}")
        paths += data
    if not paths:
        raise UserError(f"no data file at {pattern}. Give a file, folder or glob of {KINDS}.")
    return from_paths(pattern, list(dict.fromkeys(paths)), is_known, encoding)


def from_paths(
    name: str, paths: list[Path], is_known: IsKnown, encoding: str | None = None
) -> Rows:
    for path in paths:
        if formats.suffix_of(path) not in formats.SUFFIXES:
            raise UserError(f"{path} is of no known type. Save it as one of {KINDS}.")

    def read() -> Iterator[tuple[str, Any]]:
        for path in paths:
            for place, row in formats.read_file(path, encoding, is_known):
                formats.check_size(row, f"{path}, {place}")
                yield f"{path}, {place}", row

    def digest() -> str:
        digests = []
        for path in paths:
            with path.open("rb") as file:
                digests.append((str(path), hashlib.file_digest(file, "sha256").hexdigest()))
        return str([digests, encoding])

    return Rows(name, read, digest, paths)


def first_of(rows: Rows, count: int) -> Rows:
    """The first rows or, if there are no more than that, `rows` itself."""
    first = list(itertools.islice(rows.read(), count + 1))
    if len(first) <= count:
        return rows
    name = f"the first {count} rows of {rows.name}"
    return Rows(name, lambda: iter(first[:count]), lambda: str(first), [], False)


def is_saved_dataset(folder: Path) -> bool:
    one_split = (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    return one_split or (folder / "dataset_dict.json").exists()


@contextmanager
def offline_if_away(name: str) -> Iterator[None]:
    """The hub is asked once, as `datasets` would wait for it anew with every file."""
    import datasets
    import huggingface_hub as hub

    was_offline = datasets.config.HF_HUB_OFFLINE
    try:
        if not (was_offline or Path(name).is_dir() or "://" in name):
            # If the hub refuses the name, `datasets` gets that answer too, and explains it.
            with suppress(hub.errors.HfHubHTTPError, hub.errors.HFValidationError):
                hub.dataset_info(name, timeout=10)
    except Exception as error:  # those of the hub's HTTP library share no base with the others
        notice(f"using only what the cache has of {name}: {first_line(error)}")
        datasets.config.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def load_splits(name: str, config: str | None, cache_dir: str | None) -> Any:
    """Each split as a `Dataset` or, in a folder of text files, as the files for our own readers."""
    import datasets

    datasets.disable_progress_bars()
    if is_saved_dataset(Path(name)):
        return datasets.load_from_disk(name)
    # Left to itself, the library's CSV reader turns 007 into 7 and NA into None.
    texts = dict.fromkeys(["instruction", *itertools.chain(*SPELLINGS.values())], str)
    as_text: Any = {"converters": texts, "keep_default_na": False, "na_values": [""]}
    try:
        builder = datasets.load_dataset_builder(name, config, cache_dir=cache_dir)
    except ValueError as error:
        if "Couldn't find cache" not in str(error):
            raise
        # Offline, the cache knows CSV files only by the options that read them.
        cached = set(re.findall(r"'([^']+)-[0-9a-f]{16}'", str(error)))
        config = config or (cached.pop() if len(cached) == 1 else None)
        return datasets.load_dataset(name, config, cache_dir=cache_dir, **as_text)
    files = builder.config.data_files if Path(name).is_dir() else {}
    splits = {str(s): [p for p in map(Path, files[s]) if not is_run_output(p)] for s in files}
    suffixes = {formats.suffix_of(path) for paths in splits.values() for path in paths}
    if splits and suffixes <= set(formats.SUFFIXES) - {".parquet"}:
        return splits
    options = as_text if builder.info.builder_name == "csv" else {}
    return datasets.load_dataset(name, config, cache_dir=cache_dir, **options)


def from_dataset(
    name: str,
    config: str | None,
    cache_dir: str | None,
    is_known: IsKnown,
    encoding: str | None = None,
) -> tuple[Rows, Rows | None]:
    """A data set's training split, and its own held-out split if it has one."""
    require("datasets", f"unlike a plain --train_file, the data set {name}")
    try:
        with offline_if_away(name):
            splits = load_splits(name, config, cache_dir)
    except Exception as error:  # the library raises many kinds, which share no base
        raise UserError(
            f"cannot load the data set {name}: {first_line(error.__cause__ or error)}. "
            "Check its name and --dataset_config_name, or give files as --train_file."
        ) from None
    rows = {
        split: from_paths(f"{name} ({split})", x, is_known, encoding)
        if isinstance(x, list)
        else from_arrow(name, split, x)
        for split, x in (splits if isinstance(splits, dict) else {"train": splits}).items()
    }
    return choose_splits(name, rows)


def without_arrays(value: Any) -> Any:
    """numpy's and torch's scalars and arrays, at any depth, as Python's numbers and lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if type(value) is dict:
        return {key: without_arrays(x) for key, x in value.items()}
    return list(map(without_arrays, value)) if type(value) is list else value


def from_arrow(name: str, split: str, dataset: Any) -> Rows:
    def read() -> Iterator[tuple[str, Any]]:
        for number, row in enumerate(dataset, 1):
            formats.check_size(row, place := f"{name}, {split} row {number}")
            yield place, formats.without_filler(without_arrays(row))

    def digest() -> str:
        files = [Path(entry["filename"]) for entry in dataset.cache_files]
        return str([dataset._fingerprint, [(str(f), f.stat().st_mtime_ns) for f in files]])

    return Rows(f"{name} ({split})", read, digest)


def from_list(name: str, rows: list[Any]) -> Rows:
    places = [f"{name}, row {number}" for number in range(1, len(rows) + 1)]
    for place, row in zip(places, rows, strict=True):
        formats.check_size(row, place)
    rows = without_arrays(rows)
    return Rows(name, lambda: zip(places, rows, strict=True), lambda: str(rows), [], False)


def from_python(given: Any) -> tuple[Rows, Rows | None]:
    """A list of rows, a `Dataset`, or a dict that has one of those for each split."""
    name = "the rows given"
    rows = {
        split: from_arrow(name, split, x) if hasattr(x, "cache_files") else from_list(name, list(x))
        for split, x in (given if isinstance(given, dict) else {"train": given}).items()
    }
    return choose_splits(name, rows)


def choose_splits(name: str, splits: dict[str, Rows]) -> tuple[Rows, Rows | None]:
    # UltraFeedback has train_prefs and test_prefs, beside splits that hold no pairs.
    train = next((s for s in ("train", "train_prefs", "train_sft") if s in splits), None)
    if train is None and len(splits) > 1:
        raise UserError(f"{name} has no train split, only {', '.join(splits)}. Use --train_file.")
    names = [train.replace("train", word) for word in HELD_OUT] if train else []
    held_out = next((splits[split] for split in names if split in splits), None)
    return splits[train] if train else next(iter(splits.values())), held_out


@functools.cache
def import_file(path: Path) -> Any:
    """Once in a run: `resolve` clears the cache, so that the next run sees any edit."""
    spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    # From the source, as Python's bytecode cache misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def load_function(spec: Function, flag: str) -> Callable[..., Any]:
    """The function that FILE.py:NAME names."""
    if callable(spec):
        return spec
    file, _, name = spec.rpartition(":")
    if not (file.endswith(".py") and Path(file).is_file()):
        raise UserError(f"{flag} {spec}: no such Python file. Write it as FILE.py:NAME.")
    module = import_file(Path(file).resolve())
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{flag}: {file} has no function {name}. Check the name.")
    return function


def named_by_functions(args: Any) -> frozenset[str]:
    """The columns that the reward and reply functions name, in lower case."""
    specs = args.reward_functions().values() if isinstance(args, ScoringFlags) else []
    functions = [load_function(spec, "--reward_fn") for spec in specs]
    if args.reply_fn:
        functions.append(load_function(args.reply_fn, "--reply_fn"))
    return frozenset(name.lower() for f in functions for name in inspect.signature(f).parameters)
