"""The output folder. One run owns it, and what it publishes there is whole or absent.

A run removes only what a run has recorded writing, and only once the new result is safe.
"""

import errno
import itertools
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from rlhf.ddp import gather
from rlhf.flags.values import REPLACING
from rlhf.messages import UserError, first_line, notice
from rlhf.pretrained.files import read_json, write_json
from rlhf.pretrained.fingerprints import checksum
from rlhf.pretrained.source import check_format, read_record
from rlhf.pretrained.written import (
    LOGS,
    MARKERS,
    RECORD,
    add_written,
    is_checkpoint,
    record_written,
    results_in,
    written_in,
)
from rlhf.run.process.ranks import on_main_rank

STATE, README = "state.json", "README.md"
REPLACED = "replaced"  # the folder in which an earlier result waits until the new one is safe


class CannotSave(UserError):
    """The disk refused a write."""


@contextmanager
def disk_errors(target: Path, temporary: Path, remedy: str) -> Iterator[None]:
    """If the disk refuses a write, remove `temporary` and raise `CannotSave`."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers wrap the system's error in their own.
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        shutil.rmtree(temporary, ignore_errors=True)
        cause = "the disk is full" if os.strerror(errno.ENOSPC) in str(error) else first_line(error)
        raise CannotSave(f"cannot save to {target}: {cause}. {remedy}") from None


def flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def signed(text: bytes) -> bytes:
    """A model card with a last line by which a later run knows that nobody has edited it."""
    line = f"<!-- {zlib.crc32(text):08x}: a later run replaces this card unless you edit it -->\n"
    return text + line.encode()


def damage(checkpoint: Path) -> str | None:
    try:
        state = read_json(checkpoint / STATE)
        check_format(state, checkpoint)
        changed = (
            name for name, crc in state["files"].items() if checksum(checkpoint / name) != crc
        )
        return next((f"{name} has changed" for name in changed), None)
    except (FileNotFoundError, ValueError, KeyError) as error:
        return first_line(error)


def remove(path: Path) -> None:
    """Delete a file or a folder. Of a symbolic link, delete the link and not its target."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def unused_name(path: Path, suffix: str) -> Path:
    names = (f"{path}{suffix}{number or ''}" for number in itertools.count())
    return Path(next(name for name in names if not os.path.lexists(name)))


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.temporary = path, path / ".partial"
        # The system releases it however the process dies. Within one process, as in a notebook
        # after an error, the next run takes it over.
        self.lock = FileLock(path / ".lock", is_singleton=True)
        self.lock_id: int | None = None  # the inode of the lock's file, once it is held

    @staticmethod
    def new(stem: str) -> Path:
        paths = (Path("outputs", f"{stem}-{number}") for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def claim(self, may_hold_result: bool) -> bool:
        """Lock the folder. Returns whether it holds an earlier result."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock.release(force=True)  # this process may hold it on a file that was deleted
            self.lock.acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"another run is using {self.path}. Give another --output_dir."
            ) from None
        except OSError as error:
            raise UserError(
                f"cannot write to {self.path}: {error.strerror}. Give another --output_dir."
            ) from None
        self.lock_id = (self.path / ".lock").stat().st_ino
        ours = written_in(self.path)
        found = [self.path / name for name in sorted(results_in(self.path))]
        found = [path for path in found if path.stat().st_size] + self.checkpoints()
        for path in found:
            if not (path.name in ours or is_checkpoint(path)):
                raise UserError(
                    f"{path} was made by you or by another program, and a run would replace it. "
                    "Move it, or give another --output_dir."
                )
        if found and not may_hold_result:
            raise UserError(
                f"{self.path} holds an earlier result ({found[0].name}). "
                "Add --resume to continue it or --overwrite_output_dir to replace it, "
                "or give another --output_dir."
            )
        return bool(found)

    def is_claimed(self) -> bool:
        """False if the folder has been deleted since `claim`, even if it exists again."""
        lock = self.path / ".lock"
        return lock.exists() and lock.stat().st_ino == self.lock_id

    def check_is_shared(self) -> None:
        """All ranks must find a token that rank 0 has just written."""
        mark, token = self.path / ".run", gather(uuid.uuid4().bytes)[0]
        on_main_rank(lambda: mark.write_bytes(token))
        if not all(gather(mark.exists() and mark.read_bytes() == token)):
            raise UserError(
                f"the machines do not share {self.path}, as sharded or resumed runs must. "
                "Give an --output_dir on a shared file system."
            )

    def read(self, name: str) -> dict[str, Any]:
        return read_record(self.path / name) if (self.path / name).exists() else {}

    def has_model(self) -> bool:
        return any((self.path / marker).exists() for marker in MARKERS)

    def has_adapter(self) -> bool:
        return (self.path / "adapter_config.json").exists()

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [
            p for p in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name)
        ]
        found = [p for p in found if not p.is_dir() or any(p.iterdir())]
        return sorted(found, key=lambda path: int(path.name.partition("-")[2]))

    def newest_whole_checkpoint(self) -> Path | None:
        for checkpoint in reversed(self.checkpoints()):
            try:
                fault = damage(checkpoint)
            except OSError as error:  # it may well be whole
                raise UserError(
                    f"cannot read {checkpoint}: {first_line(error)}. Make it readable, or move it "
                    "away to resume from the one before."
                ) from None
            if fault is None:
                return checkpoint
            notice(f"{checkpoint} is damaged ({fault}), so it is renamed and not used")
            checkpoint.rename(unused_name(checkpoint, ".damaged"))
        return None

    def model_files(self) -> list[Path]:
        """The markers come first, so that half a model never opens."""
        names = sorted(written_in(self.path) - set(LOGS), key=lambda name: name not in MARKERS)
        paths = [self.path / name for name in names if Path(name).name == name != ".."]
        if (card := self.path / README).is_file():
            text = card.read_bytes()
            paths += [card] if text == signed(text.rpartition(b"<!--")[0]) else []
        return [path for path in paths if os.path.lexists(path)]

    def remove_model(self) -> None:
        for path in self.model_files():
            remove(path)
        record_written(self.path, written_in(self.path) & set(LOGS))

    def earlier_results(self) -> list["Folder"]:
        """Those that `set_result_aside` made, oldest first. No run has ever locked one."""
        paths = [
            p for p in self.path.glob(f"{REPLACED}*") if re.fullmatch(rf"{REPLACED}\d*", p.name)
        ]
        paths = [p for p in paths if (p / RECORD).exists() and not (p / ".lock").exists()]
        return [Folder(p) for p in sorted(paths, key=lambda p: (len(p.name), p.name))]

    def move_result(self, target: "Folder") -> None:
        """Only renames, so that it also works on a full disk."""
        names = written_in(self.path)
        logs = [self.path / name for name in LOGS if name in names and (self.path / name).exists()]
        for path in [*self.model_files(), *self.checkpoints(), *logs, self.path / RECORD]:
            if os.path.lexists(path):
                path.replace(target.path / path.name)

    def set_result_aside(self) -> None:
        """The new folder has its record first, so that a crash or a full disk loses no file."""
        (staged := self.temporary / REPLACED).mkdir()
        record_written(staged, written_in(self.path))
        path = staged.rename(unused_name(self.path / REPLACED, ""))
        if self.has_model() or self.checkpoints():
            notice(f"the earlier result waits in {path} until the new one is saved")
        self.move_result(Folder(path))

    def bring_result_back(self) -> bool:
        """For a run that could save nothing of its own. Returns whether there was one."""
        earlier = [x for x in self.earlier_results() if x.has_model() or x.checkpoints()]
        if not (earlier and self.is_claimed()) or self.has_model() or self.checkpoints():
            return False
        for name in written_in(self.path) & set(LOGS):
            remove(self.path / name)
        earlier[-1].move_result(self)
        with suppress(OSError):  # the user has put something in it
            earlier[-1].path.rmdir()
        return True

    def remove_earlier_results(self) -> None:
        for earlier in self.earlier_results():
            earlier.remove_model()
            earlier.remove_checkpoints()
            for name in (*LOGS, RECORD):
                remove(earlier.path / name)
            with suppress(OSError):  # the user has put something in it
                earlier.path.rmdir()

    def remove_checkpoint(self, checkpoint: Path) -> None:
        own = {STATE, "additional_chat_templates"}
        with suppress(OSError, ValueError, KeyError):  # without its list, all of it is kept
            own |= read_json(checkpoint / STATE)["files"].keys()
        self.clear_temporary()
        if checkpoint.is_symlink() or {path.name for path in checkpoint.iterdir()} <= own:
            checkpoint.rename(self.temporary)  # so that none is ever half deleted
            self.clear_temporary()
            return
        rest = checkpoint.rename(unused_name(checkpoint, ".yours"))
        for path in [path for path in rest.iterdir() if path.name in own]:
            remove(path)

    def remove_checkpoints(self, keep: int = 0) -> None:
        for checkpoint in self.checkpoints()[: -keep or None]:
            self.remove_checkpoint(checkpoint)

    def remove_rolling(self, spare: int = 0) -> None:
        """Delete the checkpoints that `--save_minutes` made, unless among the newest `spare`."""
        for checkpoint in self.checkpoints()[: -spare or None]:
            with suppress(OSError, ValueError):  # one that cannot be read is not ours to judge
                if read_json(checkpoint / STATE).get("rolling"):
                    self.remove_checkpoint(checkpoint)

    def clear_temporary(self) -> None:
        remove(self.temporary)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """The place to write before publishing."""
        found = self.checkpoints()
        last = f"{found[-1]} is still good" if found else "There is no earlier checkpoint"
        remedy = f"{last}. Make room, then run again with --resume."
        with disk_errors(self.path, self.temporary, remedy):
            self.temporary.mkdir(parents=True, exist_ok=True)
            yield self.temporary

    def flush_temporary(self) -> None:
        """Just before publishing. The logs on disk must reach as far as what is published."""
        for path in filter(Path.exists, map(self.path.joinpath, LOGS)):
            flush(path)
        for path in [*self.temporary.iterdir(), self.temporary]:
            flush(path)

    def publish_checkpoint(self, state: dict[str, Any], keep: int | None) -> None:
        with self.writing() as temporary:
            files = {
                path.name: checksum(path) for path in sorted(temporary.iterdir()) if path.is_file()
            }
            write_json(temporary / STATE, state | {"files": files})
            self.flush_temporary()
            remove(self.path / REPLACING)
            temporary.rename(self.path / f"checkpoint-{state['step']}")
            flush(self.path)
        self.remove_rolling(spare=1)
        if keep:
            self.remove_checkpoints(keep)

    def publish_model(self) -> None:
        """The folder also holds the logs, so files move in one by one, and the marker last."""
        with self.writing() as temporary:
            self.flush_temporary()
            remove(self.path / REPLACING)
            self.remove_model()
            paths = sorted(temporary.iterdir(), key=lambda path: path.name in MARKERS)
            for mine in (self.path / path.name for path in paths):
                if os.path.lexists(mine):  # it has come since the run began
                    notice(f"your {mine} is now {mine.rename(unused_name(mine, '.yours'))}")
            add_written(self.path, *(path.name for path in paths))
            for path in paths:
                path.replace(self.path / path.name)
            temporary.rmdir()
            flush(self.path)
        self.remove_earlier_results()

    def publish_model_card(self, text: str) -> None:
        """After `publish_model`, which removes an earlier run's card and leaves any other."""
        if os.path.lexists(self.path / README):
            notice(f"{self.path / README} is your own, so no model card replaces it")
            return
        with self.writing() as temporary:
            (temporary / README).write_bytes(signed(text.encode(errors="backslashreplace")))
            (temporary / README).replace(self.path / README)
            temporary.rmdir()
