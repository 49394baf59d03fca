"""Open a file as text, whatever compressed or encoded it, with every line ending as \\n."""

import gzip
import io
import re
from pathlib import Path
from typing import IO, Any

from rlhf.messages import UserError, notice

CHUNK = 2**20
UNICODE = "utf_16 utf_16_le utf_16_be utf_32 utf_32_le utf_32_be".split()
WINDOWS = [*(f"cp{n}" for n in (*range(1250, 1259), 874, 932, 949, 950)), "gb18030"]
NOT_UTF_8 = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a byte that is not


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def open_text(path: Path, encoding: str, **options: Any) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), encoding, **options)


def guess(sample: bytes) -> str | None:
    from charset_normalizer import from_bytes

    matches = from_bytes(sample, cp_isolation=UNICODE + WINDOWS)
    if (best := matches.best()) is None:
        return None
    # A few accents fit many code pages about equally well, and 1252 is by far the commonest.
    # The Turkish one ranks first only on the evidence of its own letters.
    close = [m for m in matches if m.coherence > best.coherence - 0.07]
    is_western = any("cp1252" in m.could_be_from_charset for m in close)
    return "cp1252" if is_western and best.encoding != "cp1254" else best.encoding


def find_encoding(path: Path, given: str | None = None) -> str:
    """UTF-8 if all of the file is; else the one given, or a guess. A notice names any other."""
    sample, line, n_bad, n_good = b"", 1, 0, 0
    with open_bytes(path) as file:
        start = file.read(CHUNK)
    is_wide = start.count(0) > len(start) / 8 or start[:2] in (b"\xff\xfe", b"\xfe\xff")
    with open_text(path, "utf-8", errors="surrogateescape") as file:
        while not is_wide and (text := file.read(CHUNK)):
            bad = [] if text.isascii() else NOT_UTF_8.findall(text)
            n_bad += len(bad)
            n_good += len(text) - len(text.encode("ascii", "ignore")) - len(bad)
            if not sample:
                line += text.count("\n", 0, text.find(bad[0]) if bad else None)
            if bad and not sample:  # the guess reads a few pages, so they must hold such bytes
                lines = (text + file.readline(CHUNK)).split("\n")
                lines = lines if len(text) < 2500 else [*filter(NOT_UTF_8.search, lines)]
                sample = "\n".join(lines).encode("utf-8", "surrogateescape")
    if not (sample := start if is_wide else sample):
        return "utf-8-sig"
    encoding = given or guess(sample)
    # Other encodings form UTF-8 characters only by chance. More than that is damaged UTF-8.
    if not encoding or (not given and n_good > n_bad * (0.05 if encoding == "cp1252" else 0.5)):
        raise UserError(
            f"{path}, line {line}: this is not UTF-8, and no other encoding fits the whole file. "
            "Save it as UTF-8, or name its --encoding."
        )
    text = sample.decode(encoding, "replace")
    first = next((i for i, character in enumerate(text) if not character.isascii()), 0)
    notice(
        f"{path} is not UTF-8. It is read as {encoding}: {text[max(first - 30, 0) :][:80]!r}. "
        "If that looks wrong, name the right --encoding."
    )
    return encoding
