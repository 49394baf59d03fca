"""Read JSON, JSON Lines, CSV, TSV, Parquet and plain text as a stream of (place, row)."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rlhf.flags.base import require
from rlhf.messages import UserError, first_line

MAX_ROW_CHARACTERS = 2**24
MAX_JSON_CHARACTERS = 2**31  # of a file that is not JSON Lines, and so is decoded at once
MAX_DEPTH = 64
TOO_LARGE = f"a row is over {MAX_ROW_CHARACTERS:,} characters. Split it, or remove it."
TOO_DEEP = f"a row is nested over {MAX_DEPTH} deep. Flatten or remove it."
HEADER_WITHIN = 30  # lines
WRAPPERS = ("data", "rows", "records", "items", "examples")  # {"data": [rows]}
TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt")

Rows = Iterator[tuple[str, Any]]  # ("line 3", a dict of columns)
BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    is_utf_8 = codecs.lookup(encoding or "utf-8").name == "utf-8"
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig" if is_utf_8 else encoding)


class Decimal(float):
    """A JSON number that remembers how it was written: as an answer, 1.50 is not 1.5."""

    text: str

    def __new__(cls, text: str) -> "Decimal":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


DECODER = json.JSONDecoder(parse_float=Decimal)


def check_size(row: Any, place: str) -> None:
    level, size = [row], 0
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(x) for x in level if isinstance(x, str))
        if size > MAX_ROW_CHARACTERS:
            raise UserError(f"{place}: {TOO_LARGE}")
        nested = [
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        ]
        if not nested:
            return
        level = list(itertools.chain(*nested))
    raise UserError(f"{place}: {TOO_DEEP}")


def values_in(text: str, line: int) -> Iterator[tuple[int, Any]]:
    """The JSON values that follow each other in a text, each with the number of its line."""
    at = 0
    while (start := BETWEEN_ROWS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        value, end = DECODER.raw_decode(text, start)
        yield line + text.count("\n", at, start), value
        line, at = line + text.count("\n", at, end), end


def json_values(file: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    """JSON and JSON Lines, under either name. Once a value spans lines, the rest is read whole."""
    for number, text in enumerate(iter(lambda: file.readline(MAX_JSON_CHARACTERS + 1), ""), 1):
        try:
            try:
                values = list(values_in(text, number))
            except json.JSONDecodeError:
                text += file.read(MAX_JSON_CHARACTERS)
                values = list(values_in(text, number)) if len(text) <= MAX_JSON_CHARACTERS else []
        except RecursionError:
            raise UserError(f"{path}, line {number}: {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            at = f"{error.msg}, at line {number + error.lineno - 1}"
            raise UserError(
                f"{path}, line {number}: from here on, this is not valid JSON ({at}). Fix it."
            ) from None
        if len(text) > MAX_JSON_CHARACTERS:
            raise UserError(
                f"{path} is over {MAX_JSON_CHARACTERS:,} characters, and line {number} is not a "
                "whole row. Save it as JSON Lines, with one row on each line."
            )
        yield from values


def read_json(file: IO[str], path: Path, is_known: Callable[[str], bool]) -> Rows:
    for line, value in json_values(file, path):
        if isinstance(value, dict) and not any(map(is_known, value)):
            value = next((value[key] for key in WRAPPERS if type(value.get(key)) is list), value)
        is_array = isinstance(value, list)
        for i, row in enumerate(value if is_array else [value], 1):
            place = f"item {i}" if is_array else f"line {line}"
            yield place, {"text": row} if isinstance(row, str) else row


def lines_of(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}")
        yield line


def find_header(lines: list[str], is_known: Callable[[str], bool]) -> tuple[int, str]:
    """The line and delimiter that give the most known column names; titles may stand above."""

    def rank(choice: tuple[int, str]) -> tuple[int, int, int]:
        index, delimiter = choice
        cells = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True), [])
        return len({cell for cell in cells if is_known(cell)}), -index, len(cells)

    filled = [i for i, line in enumerate(lines) if line.strip(",;\t| \n") and line[:4] != "sep="]
    # \x1f stands for no delimiter at all, so that a file of one column keeps its commas.
    return max(itertools.product(filled, "\x1f,;\t|"), key=rank, default=(0, ","))


def read_table(file: IO[str], path: Path, is_known: Callable[[str], bool]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = lines_of(file, path)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    skipped, delimiter = find_header(top, is_known)
    padded = bool(top) and all(c.startswith(" ") for c in top[skipped].split(delimiter)[1:] or [""])
    rest = itertools.chain(top[skipped:], lines)
    reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=padded)
    header: list[str] = []
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise UserError(f"{path}, {place}: {TOO_LARGE}") from None
            raise UserError(
                f"{path}, {place}: a quoted cell does not end properly ({error}). "
                'Put the whole cell in quotes, and write a quote inside it as "".'
            ) from None
        if cells is None:
            return
        if not header:
            header = cells
            if twice := [name for name in header if is_known(name) and header.count(name) > 1]:
                raise UserError(f"{path}, {place}: two columns are named {twice[0]}. Rename one.")
        elif "".join(cells[len(header) :]).strip():
            raise UserError(
                f"{path}, {place}: {len(cells)} cells under {len(header)} column names. "
                f"Put quotes round any cell that holds {delimiter!r}."
            )
        elif "".join(cells).strip():
            yield place, dict(itertools.zip_longest(header, cells[: len(header)]))


def without_filler(value: Any, in_tool: bool = False) -> Any:
    """Arrow gives every tool the arguments of all the others, as nulls. Take those out again."""
    if not isinstance(value, dict):
        return [without_filler(x, in_tool) for x in value] if isinstance(value, list) else value
    kept = ((key, x) for key, x in value.items() if x is not None or not in_tool)
    return {key: without_filler(x, in_tool or key in TOOL_KEYS) for key, x in kept}


def read_parquet(path: Path) -> Rows:
    require("pyarrow", f"reading {path}")
    import pyarrow.parquet as pq

    with open_bytes(path) as file:
        batches = pq.ParquetFile(file).iter_batches(batch_size=256)
        rows = (without_filler(row) for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, LookupError) as error:
        near = getattr(error, "object", b"")[max(getattr(error, "start", 0) - 20, 0) :][:40]
        raise UserError(
            f"cannot decode {path}{f' near {near!r}' if near else ''}: {first_line(error)}. "
            "Save it as UTF-8, or name its --encoding."
        ) from None
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}. Is the file whole?") from None


def read_text(file: IO[str], path: Path, is_known: Callable[[str], bool]) -> Rows:
    header = file.readline(MAX_ROW_CHARACTERS).split("\t")
    is_table = sum(map(is_known, header)) > 1  # Excel's "Unicode text"
    file.seek(0)
    if is_table:
        return read_table(file, path, is_known)
    lines = enumerate(lines_of(file, path), 1)
    return ((f"line {n}", {"text": line.removesuffix("\n")}) for n, line in lines if line.strip())


def read_file(path: Path, encoding: str | None, is_known: Callable[[str], bool]) -> Rows:
    """`is_known` tells the column names that mean something, by which a header is found."""
    suffix = suffix_of(path)
    read = read_json if "json" in suffix else read_text if suffix == ".txt" else read_table
    with reading(path), open_text(path, encoding) as file:
        if suffix == ".parquet":
            yield from read_parquet(path)
            return
        if "\0" in file.read(2):  # UTF-16 of plain ASCII is valid UTF-8, with NULs in between
            raise UnicodeError("it holds NUL characters, as UTF-16 does")
        file.seek(0)
        yield from read(file, path, is_known)
