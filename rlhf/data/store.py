"""Tokenize rows once into a memory-mapped file, which ranks and later runs share; and show them."""

import base64
import hashlib
import itertools
import json
import multiprocessing
import os
import pickle
import re
import sys
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from rlhf.batch import Example, Sequence
from rlhf.data.columns import Columns
from rlhf.data.cuts import Item
from rlhf.data.layouts import LABELS, Compared, Record
from rlhf.data.sources import Rows
from rlhf.data.turns import Skip
from rlhf.messages import UserError, first_line, progress, say
from rlhf.text import added_text

CHUNK_ROWS = 256  # the digests are chained by chunk, so this is part of the stored format
MAX_REASONS = 50
NOT_FOR_TRAINING = "not for training"  # how the reasons end for skips that the rows ask for
CONVERT = (
    "For another layout, such as nested text or a column that says which answer is better, write "
    "a function that returns the converted rows, and give FILE.py:NAME in place of the file."
)

Chunk = list[tuple[int, tuple[str, Any]]]  # (number, (place, row))
Encoded = tuple[list[tuple[list[int], list[float], str]], "Report"]  # (keys, rewards, its JSON)


def stable_text(value: Any) -> str:
    """Like `str`, but the same in every process: sets are sorted, and addresses are left out."""
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(repr, value))) + "}"
    return re.sub(r" at 0x\w+", "", str(value))


def digest(value: Any) -> str:
    try:
        text = json.dumps(value, default=stable_text, sort_keys=True)
    except TypeError:  # a dict's keys are tuples, or cannot be sorted
        text = stable_text(value)
    return hashlib.sha256(text.encode()).hexdigest()


def stored_columns(columns: dict[str, Any], exact: bool) -> dict[str, Any] | str:
    """For a line of JSON. If they must be `exact` and JSON would change one, a pickle as text."""
    if not columns:
        return {}
    with suppress(TypeError):
        as_json = json.loads(json.dumps(columns, default=str))
        if as_json == columns or not exact:
            return as_json
    try:
        return base64.b64encode(pickle.dumps(columns)).decode()
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"a column cannot be stored for the reward: {first_line(error)}. Give it as plain data."
        ) from None


def loaded_columns(stored: dict[str, Any] | str) -> dict[str, Any]:
    return pickle.loads(base64.b64decode(stored)) if isinstance(stored, str) else stored


@dataclass
class Report:
    read: int = 0
    used: int = 0
    cut: int = 0
    chat: int = 0  # used rows that are conversations
    strings: int = 0  # used rows whose prompt is a string
    glued: int = 0  # those with no space between prompt and answer
    skipped: dict[str, list[Any]] = field(default_factory=dict)  # reason → [count, first place]
    unused: dict[str, list[Any]] = field(default_factory=dict)  # the same, for parts of used rows
    answer_ids: list[int] = field(default_factory=list)  # the distinct tokens that are trained
    # Checkpoints hold these two, so how they are made is part of the stored format.
    tokens_digest: str = ""
    columns_digest: str = ""

    def add(self, other: "Report") -> None:
        for name, new in vars(other).items():
            if isinstance(old := getattr(self, name), dict):
                for reason, (count, place) in new.items():
                    tally(old, reason, place, count)
            elif isinstance(old, list):
                setattr(self, name, list({*old, *new}))
            else:
                setattr(self, name, digest([old, new]) if isinstance(old, str) else old + new)

    @property
    def faulty(self) -> int:
        """The rows that were skipped against their author's wish."""
        return sum(n for why, (n, _) in self.skipped.items() if not why.endswith(NOT_FOR_TRAINING))

    def __str__(self) -> str:
        skipped = self.read - self.used
        text = f"rows: read {self.read}, used {self.used}, cut {self.cut}, skipped {skipped}"
        for verdict, reasons in (("skipped", self.skipped), ("with an unused part", self.unused)):
            text += "".join(
                f"\n  {n} {verdict}, first {at}: {why}" for why, (n, at) in reasons.items()
            )
        return text


def tally(reasons: dict[str, list[Any]], reason: str, place: str, count: int = 1) -> None:
    reason = reason if reason in reasons or len(reasons) < MAX_REASONS else "other reasons"
    reasons.setdefault(reason, [0, place])[0] += count


@dataclass
class Job:
    """Turns a chunk of rows into examples, and accounts for all that is not in them."""

    columns: Columns
    encode: Callable[[Record], list[Item]]
    kind: str
    keeps_columns: bool
    named: frozenset[str] = frozenset()  # the columns that a reward function names

    def items(self, row: Any) -> tuple[Record, list[Item], set[str]]:
        """A row's record, its examples, and a line for each part of it that they leave unused."""
        if isinstance(row, Compared):
            row, record, reward = row.row, row.record, self.columns.reward
        else:
            record = self.columns.record_of(row)
            reward = self.columns.reward if self.kind == "rewarded" and not record.pair else ""
        if record.excluded_by not in ("", reward, *(LABELS if self.kind != "answers" else ())):
            raise Skip(f"its {record.excluded_by} column marks it as {NOT_FOR_TRAINING}")
        items = self.encode(record)
        notes = self.columns.unused(row, record, self.kind, self.named | {reward})
        return record, items, notes.union(*(item.notes for item in items))

    def __call__(self, chunk: Chunk) -> Encoded:
        stored, tokens, columns, report = [], [], [], Report(read=len(chunk))
        for number, (place, row) in chunk:
            try:
                record, items, notes = self.items(row)
                kept = {
                    "columns": stored_columns(record.columns, self.keeps_columns),
                    "own_columns": stored_columns(
                        record.own_columns if self.keeps_columns else {}, exact=True
                    ),
                }
            except Skip as reason:
                tally(report.skipped, str(reason), f"row {number} ({place})")
                continue
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            for note in sorted(notes):
                tally(report.unused, note, f"row {number} ({place})")
            keys = keys_of(record)
            report.used += 1
            report.cut += any(item.was_cut for item in items)
            report.chat += record.is_conversation
            report.strings += record.form == "strings"
            report.glued += is_glued(record)
            for item in items:
                sequences, rewards = item.example.sequences, item.example.rewards
                brief = [[s.ids, list(map(int, s.is_answer)), s.continues] for s in sequences]
                fields = vars(item.record) | kept
                line = json.dumps([brief, rewards, fields], default=str, separators=(",", ":"))
                for s in sequences:
                    report.answer_ids += set(itertools.compress(s.ids, s.is_answer))
                stored.append(([number, *keys], rewards, line + "\n"))
                tokens.append([[[s.ids, s.is_answer] for s in sequences], rewards])
            columns.append(record.columns)
        report.tokens_digest, report.columns_digest = digest(tokens), digest(columns)
        return stored, report


def keys_of(record: Record) -> list[int]:
    """Hashes of a row's prompt and of the whole row, whatever their case and spacing."""
    roles = [turn["role"] for turn in record.turns] + ["assistant"]
    first_answer = roles.index("assistant", roles.index("user"))
    end = record.n_prompt or first_answer
    whole = [turn["content"] for turn in record.turns + record.pair]
    prompt = whole[1:] if record.form == "text" else whole[:end]  # plain text is its own prompt
    if record.is_inferred and (question := re.match(r"(?s).*[?:\n]", prompt[0])):
        prompt = [question[0]]
    plain = ([" ".join(text.casefold().split()) for text in texts] for texts in (prompt, whole))
    return [int(digest(texts)[:13], 16) for texts in plain]  # 52 bits, which a float64 holds


def is_glued(record: Record) -> bool:
    texts = [turn["content"] for turn in record.turns + record.pair]
    if record.form != "strings" or len(texts) < 2 or " " not in texts[0]:
        return False
    return not texts[0][-1].isspace() and texts[1][:1].isalnum()


worker_job: list[Job] = []  # sent to each worker once, as a tokenizer is slow to pickle


def keep_job(job: Job) -> None:
    worker_job.append(job)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def exit_with_parent() -> None:
    """A killed run cannot shut its pool down, and the workers would wait for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_kept_job(chunk: Chunk) -> Encoded:
    return worker_job[0](chunk)


def encoded_chunks(rows: Rows, job: Job, workers: int) -> Iterator[Encoded]:
    numbered = enumerate(rows.read(), 1)
    chunks = iter(lambda: list(itertools.islice(numbered, CHUNK_ROWS)), [])
    context = None
    if not workers:  # a few rows are done before the workers would have started
        yield from map(job, itertools.islice(chunks, 4))
        # Only forked workers start without running the user's program again.
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        workers = min(len(os.sched_getaffinity(0)), 16) if can_fork and rows.can_pickle else 1
        context = multiprocessing.get_context("fork") if can_fork else None
    if workers == 1:
        yield from map(job, chunks)
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or each worker warns
    with ProcessPoolExecutor(workers, context, initializer=keep_job, initargs=(job,)) as pool:
        waiting: deque[Future] = deque()  # bounded, or the whole file would queue up in memory
        for chunk in chunks:
            waiting.append(pool.submit(run_kept_job, chunk))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


class Store:
    """KEY.jsonl has a line for each example, KEY.npy indexes them, and KEY.json is the report."""

    def __init__(self, rows: Rows, job: Job, settings: str, folder: Path, workers: int = 1) -> None:
        """`settings` must change whenever `job` would give other tokens."""
        code = [p.read_text(encoding="utf-8") for p in sorted(Path(__file__).parent.glob("*.py"))]
        key = digest([rows.digest(), settings, code])[:32]
        folder.mkdir(parents=True, exist_ok=True)
        paths = lines, index, summary = [
            folder / (key + end) for end in (".jsonl", ".npy", ".json")
        ]
        with FileLock(folder / f"{key}.lock"):  # one rank makes it while the others wait
            if not all(path.exists() for path in paths):
                write(encoded_chunks(rows, job, workers), *paths)
        self.report = Report(**json.loads(summary.read_text(encoding="utf-8")))
        if not self.report.used:
            why = f"\n{self.report}\n{CONVERT}"
            why = why if self.report.read else " It is empty: give a file with rows."
            raise UserError(f"{rows.name} has no row that this script can use.{why}")
        self.lines, table = np.memmap(lines, mode="r"), np.load(index)
        self.row_numbers, self.prompt_keys, self.row_keys = table[:, :3].astype(int).T
        self.offsets = np.append(0, table[:, 3].cumsum()).astype(int)
        self.rewards = table[:, 4:]  # [examples, 2], filled up with NaN

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, i: int) -> Item:
        brief, rewards, record = json.loads(self.lines[slice(*self.offsets[i : i + 2])].tobytes())
        sequences = [Sequence(ids, list(map(bool, mask)), more) for ids, mask, more in brief]
        record |= {name: loaded_columns(record[name]) for name in ("columns", "own_columns")}
        return Item(Example(sequences, rewards), Record(**record))


def write(chunks: Iterator[Encoded], lines: Path, index: Path, summary: Path) -> None:
    partial, report, table = lines.with_suffix(".partial"), Report(), array("d")
    bar = progress(None, "tokenizing", unit=" rows")
    try:
        with bar, partial.open("wb") as file:
            for stored, counts in chunks:
                for keys, rewards, line in stored:
                    table.extend([*keys, file.write(line.encode()), *rewards, np.nan, np.nan][:6])
                report.add(counts)
                bar.update(counts.read)
            file.flush()
            os.fsync(file.fileno())
        lines.unlink(missing_ok=True)
        np.save(index, np.reshape(table, (-1, 6)))
        summary.write_text(json.dumps(vars(report)), encoding="utf-8")
        partial.replace(lines)  # last, so that a store is whole or missing
    finally:
        partial.unlink(missing_ok=True)


def marked(sequence: Sequence, tokenizer: Any) -> str:
    """The text of a sequence, with its trained spans in ⟦ ⟧."""
    text, end = "", 0
    for trained, run in itertools.groupby(sequence.is_answer):
        start, end = end, end + len(list(run))
        piece = added_text(tokenizer, sequence.ids[:start], sequence.ids[start:end], special=True)
        piece = piece.replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")
        text += f"⟦{piece}⟧" if trained else piece
    return text


def preview(store: Store, count: int, tokenizer: Any, marks_prompt: bool) -> None:
    """`marks_prompt` marks the whole of each example's first sequence, as ORPO's loss covers it."""
    for index in range(min(count, len(store))):
        example = store[index].example
        is_pair = len(example.sequences) == 2 and not example.sequences[1].continues
        for i, sequence in enumerate(example.sequences):
            notes = [f"row {store.row_numbers[index]}", f"{len(sequence.ids)} tokens"]
            notes += [("chosen", "rejected")[i]] if is_pair else []
            notes += [f"reward {example.rewards[i * is_pair]:g}"] if example.rewards else []
            say(f"--- example {index + 1}: {', '.join(notes)}")
            shown = Sequence.join([], sequence.ids) if marks_prompt and i == 0 else sequence
            say(marked(shown, tokenizer))
