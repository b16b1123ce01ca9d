"""Writing files and folders so that a crash leaves the old one or the new one, and never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wholebatch._errors import RunError


def partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def remove(path: Path) -> None:
    """Take a file or folder away at once, then delete it."""
    if path.is_dir():
        doomed = path.with_name(f".{path.name.lstrip('.')}.removed")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish(path: Path) -> None:
    """Put `partial(path)` in the place of `path`, once it is on the disk."""
    draft = partial(path)
    for item in [*draft.rglob("*"), draft]:
        sync(item)
    if path.is_dir():
        remove(path)
    draft.replace(path)
    sync(path.parent)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A place to write a file or folder, which becomes `path` if the block succeeds."""
    remove(partial(path))
    try:
        with explained(path):
            yield partial(path)
            publish(path)
    finally:
        remove(partial(path))


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns a failure of the disk into a message."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers report the system's errors in kinds of their own.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        reason = getattr(error, "strerror", None) or error
        raise RunError(
            f"{path} cannot be written: {reason}. What was saved before is whole; the same command resumes from it."
        ) from None
