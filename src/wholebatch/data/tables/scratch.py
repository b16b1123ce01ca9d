"""Memory-mapped Arrow files in a temporary folder, so that data need not fit in memory."""

import atexit
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
from datasets import Dataset

from wholebatch._errors import InputError

CHUNK_ROWS, CHUNK_BYTES = 512, 4 << 20


@functools.cache
def _folder(owner: int) -> Path:
    """One folder for each process, so that the processes of a job need no lock."""
    folder = Path(tempfile.mkdtemp(prefix="wholebatch-"))

    def remove() -> None:
        if os.getpid() == owner:  # a forked worker inherits this hook
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return folder


def new_path(suffix: str) -> Path:
    return _folder(os.getpid()) / f"{uuid.uuid4().hex}{suffix}"


def write(chunks: Iterable[pa.Table], schema: pa.Schema) -> Dataset:
    """All the chunks' rows, with one chunk in memory at a time."""
    path = new_path(".arrow")
    with pa.ipc.new_stream(str(path), schema) as writer:
        for chunk in filter(len, chunks):
            try:
                writer.write_table(chunk.combine_chunks())
            except OSError as error:
                raise InputError(f"Cannot write {path}: {error}. Set TMPDIR to a folder with more room.") from None
    return Dataset.from_file(str(path))
