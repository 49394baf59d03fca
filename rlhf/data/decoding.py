"""Open a file as text, whatever compressed or encoded it, with every line ending as \\n."""

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, Any

from rlhf.messages import UserError

CHUNK = 2**20
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def find_encoding(path: Path) -> str:
    """By a byte-order mark or zero bytes; else UTF-8; else Windows-1252, if that is credible."""
    with open_bytes(path) as file:
        chunk = file.read(CHUNK)
        for mark, encoding in MARKS.items():
            if chunk.startswith(mark):
                return encoding
        if chunk.count(0) > len(chunk) / 8:
            return "utf-16-le" if chunk[1::2].count(0) > chunk[::2].count(0) else "utf-16-be"

        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        line, first_bad, n_good, n_bad, n_in_runs = 1, 0, 0, 0, 0
        while True:
            text = decoder.decode(chunk, final=not chunk)
            if not text.isascii():
                bad = list(re.finditer("[\udc80-\udcff]+", text))
                if bad and not first_bad:
                    first_bad = line + text.count("\n", 0, bad[0].start())
                n_bad += sum(len(run[0]) for run in bad)
                n_in_runs += sum(len(run[0]) for run in bad if len(run[0]) > 2)
                n_good += len(text.encode("utf-8", "ignore")) - len(text.encode("ascii", "ignore"))
            if not chunk:
                break
            line, chunk = line + text.count("\n"), file.read(CHUNK)
    if not n_bad:
        return "utf-8-sig"
    # Western text has single accented letters; Cyrillic, Greek and Chinese encodings have runs.
    if n_good > n_bad / 10 or n_in_runs > n_bad / 2:
        raise UserError(
            f"{path}, line {first_bad}: this is not UTF-8, and the file does not look like "
            "Windows-1252 either. Save it as UTF-8."
        )
    return "cp1252"


def open_text(path: Path) -> IO[str]:
    encoding = find_encoding(path)
    return io.TextIOWrapper(open_bytes(path), encoding=encoding)
