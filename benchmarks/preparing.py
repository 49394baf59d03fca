"""Seconds to prepare a file of chats, beside a batched `datasets.map` that makes no loss masks.

Also the whole process of `--preview 1` on that file and on its first 100 rows, with a cold cache.
"""

import shutil
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoConfig, AutoTokenizer

from benchmarks import common
from benchmarks.common import CHAT_MODEL
from rlhf.data import load_data, resolve
from rlhf.flags import TrainingFlags


def numbered(rows: list[Any], count: int) -> list[Any]:
    """`count` chats, in which no two messages are alike."""
    chats = (rows[i % len(rows)]["messages"] for i in range(count))
    return [
        {"messages": [turn | {"content": f"{i}. {turn['content']}"} for turn in chat]}
        for i, chat in enumerate(chats)
    ]


def ours(path: Path, cache: Path, workers: int) -> None:
    flags: Any = {"model_name_or_path": str(path.parent / "model"), "cache_dir": str(cache)}
    flags |= {"preprocessing_num_workers": workers} if workers else {}
    load_data(resolve(TrainingFlags(train_file=str(path), **flags)), "answers")


def batched_map(path: Path, cache: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(path.parent / "model")
    rows = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=str(cache))

    def tokenize(batch: Any) -> Any:
        return {"ids": tokenizer.apply_chat_template(batch["messages"])["input_ids"]}

    rows.map(tokenize, batched=True, remove_columns=rows.column_names)


def preview(path: Path, cache: Path) -> None:
    flags = common.words(model_name=path.parent / "model", train_file=path, cache_dir=cache)
    common.execute([sys.executable, "train_sft.py", "--preview", 1, *flags])


def main() -> None:
    parser = common.options(__doc__, "chats")
    parser.add_argument("--rows", type=int, default=50_000)
    args = parser.parse_args()
    folder, rows = args.work / "preparing", numbered(common.read_rows(args.chats), args.rows)
    large = common.write_rows(folder / "large.jsonl", rows)
    small = common.write_rows(folder / "small.jsonl", rows[:100])
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    tokenizer.save_pretrained(folder / "model")
    AutoConfig.from_pretrained(CHAT_MODEL).save_pretrained(folder / "model")
    jobs = {
        "ours, in one process": partial(ours, large, workers=1),
        "ours, by default": partial(ours, large, workers=0),
        "datasets.map": partial(batched_map, large),
        "--preview 1": partial(preview, large),
        "--preview 1, of 100 rows": partial(preview, small),
    }
    seconds = {}
    for name, job in jobs.items():
        shutil.rmtree(folder / "cache", ignore_errors=True)
        start = time.perf_counter()
        job(folder / "cache")
        seconds[name] = time.perf_counter() - start
    common.table([f"{args.rows} chats", "seconds"], list(map(list, seconds.items())))


if __name__ == "__main__":
    main()
