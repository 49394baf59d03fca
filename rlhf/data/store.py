"""Tokenize rows once into a memory-mapped Arrow file, which every rank and later run shares."""

import hashlib
import itertools
import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock
from tqdm import tqdm

from rlhf.batch import Example, Sequence
from rlhf.data.layouts import Columns, Record, Skip, recognise
from rlhf.data.sources import Rows
from rlhf.data.tokens import Item
from rlhf.messages import UserError

CHUNK_ROWS = 256  # the digests are chained by chunk, so this is part of the stored format
MAX_REASONS = 20
SEQUENCE = [
    ("ids", pa.list_(pa.int32())),
    ("is_answer", pa.list_(pa.bool_())),
    ("continues", pa.bool_()),
]
SCHEMA = pa.schema(
    [
        ("row", pa.int64()),  # the examples of one row are held out together
        ("sequences", pa.list_(pa.struct(SEQUENCE))),
        ("rewards", pa.list_(pa.float64())),
        ("record", pa.string()),
    ]
)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()


@dataclass
class Report:
    read: int = 0
    used: int = 0
    cut: int = 0
    chat: int = 0  # used rows that are conversations
    glued: int = 0  # used strings with no space between prompt and answer
    reasons: dict[str, list[Any]] = field(default_factory=dict)  # reason → [count, first place]
    # Checkpoints hold these two, so how they are made is part of the stored format.
    tokens_digest: str = ""
    columns_digest: str = ""

    def skip(self, reason: str, count: int, place: str) -> None:
        if reason not in self.reasons and len(self.reasons) >= MAX_REASONS:
            reason = "other reasons"
        self.reasons.setdefault(reason, [0, place])[0] += count

    def add(self, other: "Report") -> None:
        for name in ("read", "used", "cut", "chat", "glued"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for reason, (count, place) in other.reasons.items():
            self.skip(reason, count, place)
        self.tokens_digest = digest([self.tokens_digest, other.tokens_digest])
        self.columns_digest = digest([self.columns_digest, other.columns_digest])

    def __str__(self) -> str:
        skipped = self.read - self.used
        lines = [f"rows: read {self.read}, used {self.used}, cut {self.cut}, skipped {skipped}"]
        lines += [
            f"  {n} skipped, first {place}: {why}" for why, (n, place) in self.reasons.items()
        ]
        return "\n".join(lines)


@dataclass
class Job:
    columns: Columns
    encode: Callable[[Record], list[Item]]

    def __call__(self, chunk: list[tuple[int, tuple[str, Any]]]) -> tuple[pa.RecordBatch, Report]:
        stored, tokens, columns, report = [], [], [], Report(read=len(chunk))
        for number, (place, row) in chunk:
            try:
                record = recognise(self.columns.rename(row))
                items = self.encode(record)
            except Skip as reason:
                report.skip(str(reason), 1, f"row {number} ({place})")
                continue
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            report.used += 1
            report.cut += any(item.was_cut for item in items)
            report.chat += record.is_conversation
            report.glued += is_glued(record)
            for item in items:
                sequences, rewards = [vars(s) for s in item.example.sequences], item.example.rewards
                text = json.dumps(vars(item.record), default=str)
                stored.append(
                    {"row": number, "sequences": sequences, "rewards": rewards, "record": text}
                )
                tokens.append([[[s["ids"], s["is_answer"]] for s in sequences], rewards])
            columns.append(record.columns)
        report.tokens_digest, report.columns_digest = digest(tokens), digest(columns)
        return pa.RecordBatch.from_pylist(stored, SCHEMA), report


def is_glued(record: Record) -> bool:
    texts = [turn["content"] for turn in record.turns + record.pair]
    if record.form != "strings" or len(texts) < 2 or " " not in texts[0]:
        return False
    return not texts[0][-1].isspace() and texts[1][:1].isalnum()


worker_job: list[Job] = []  # sent to each worker once, as a tokenizer is slow to pickle


def keep_job(job: Job) -> None:
    worker_job.append(job)


def run_kept_job(chunk: Any) -> tuple[pa.RecordBatch, Report]:
    return worker_job[0](chunk)


def encoded_chunks(rows: Rows, job: Job, workers: int) -> Iterator[tuple[pa.RecordBatch, Report]]:
    numbered = enumerate(rows.read(), 1)
    chunks = iter(lambda: list(itertools.islice(numbered, CHUNK_ROWS)), [])
    if workers == 1:
        yield from map(job, chunks)
        return
    with ProcessPoolExecutor(workers, initializer=keep_job, initargs=(job,)) as pool:
        waiting: deque[Future] = deque()  # bounded, or the whole file would queue up in memory
        for chunk in chunks:
            waiting.append(pool.submit(run_kept_job, chunk))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


class Store:
    def __init__(self, rows: Rows, job: Job, settings: str, folder: Path, workers: int = 1) -> None:
        """`settings` must change whenever `job` would give other tokens."""
        code = [p.read_text(encoding="utf-8") for p in sorted(Path(__file__).parent.glob("*.py"))]
        key = digest([rows.digest(), settings, code])[:32]
        folder.mkdir(parents=True, exist_ok=True)
        tokens, summary = folder / f"{key}.arrow", folder / f"{key}.json"
        with FileLock(folder / f"{key}.lock"):  # one rank makes it while the others wait
            if not (tokens.exists() and summary.exists()):
                write(rows, job, workers, tokens, summary)
        self.report = Report(**json.loads(summary.read_text(encoding="utf-8")))
        if not self.report.used:
            remedy = (
                f"\n{self.report}" if self.report.read else " It is empty: give a file with rows."
            )
            raise UserError(f"{rows.name} has no row that this script can use.{remedy}")
        self.file = pa.ipc.open_file(pa.memory_map(str(tokens)))
        self.table = self.file.read_all()

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Item:
        [stored] = self.table.slice(index, 1).to_pylist()
        example = Example([Sequence(**s) for s in stored["sequences"]], stored["rewards"])
        return Item(example, Record(**json.loads(stored["record"])), was_cut=False)

    def row_numbers(self) -> np.ndarray:
        return self.table["row"].to_numpy()


def write(rows: Rows, job: Job, workers: int, tokens: Path, summary: Path) -> None:
    partial, report = tokens.with_suffix(".partial"), Report()
    try:
        with (
            partial.open("wb") as file,
            tqdm(desc="tokenizing", unit=" rows", leave=False, delay=1) as bar,
        ):
            with pa.ipc.new_file(file, SCHEMA) as writer:
                for batch, counts in encoded_chunks(rows, job, workers):
                    writer.write_batch(batch)
                    report.add(counts)
                    bar.update(counts.read)
            file.flush()
            os.fsync(file.fileno())
        tokens.unlink(missing_ok=True)
        summary.write_text(json.dumps(asdict(report)), encoding="utf-8")
        partial.replace(tokens)
    finally:
        partial.unlink(missing_ok=True)
