"""Reading text and replacing files, in the one way that the whole package does."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from pgtorch.errors import InputError, printable

_LOCK = ".lock"


def read_text(path: Path, limit: int) -> str:
    """A UTF-8 file of at most `limit` bytes, with or without a byte-order mark."""
    try:
        with open(path, "rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise InputError(f"{path} is larger than {limit / 2**20:g} MB, which is the limit.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _spare(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-newer")


def publish(path: Path, content: bytes) -> None:
    """Replace a file that people open. While a program such as Excel holds it, the content waits beside it."""
    with replacing(_spare(path)) as file:
        file.write(content)
    try:
        os.replace(_spare(path), path)
    except PermissionError:
        warnings.warn(
            f"{path} is open in another program, so {_spare(path).name} has its latest content.", stacklevel=1
        )


def latest(path: Path) -> Path:
    """Where `publish` last left a file's content."""
    return _spare(path) if _spare(path).exists() else path


def append(path: Path, content: bytes) -> None:
    """Add to a file, and return once that is on disk."""
    with open(path, "ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The system lets go of the lock even if the process is killed."""
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another process is writing to {folder}.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


def as_cell(value: object) -> object:
    """A spreadsheet must not take text for a formula, or for the end of a row."""
    if not isinstance(value, str):
        return value
    text = printable(value).replace("\n", "\\n")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text
