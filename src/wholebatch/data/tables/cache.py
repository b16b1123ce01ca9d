"""Data sets that `datasets` writes into its cache once, for all the processes and runs on a machine."""

import functools
import hashlib
import json
import shutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset
from filelock import FileLock

from wholebatch._errors import InputError, Notice


def cached(
    key: Any, build: Callable[[Path], tuple[Dataset, Any]], *, wait: bool = True
) -> tuple[Dataset, Any, list[str]]:
    """The data set and the JSON value that `build(empty folder)` returns, and the notices that it gave.

    `key` holds everything that they depend on, apart from the code of this package. While another process builds the
    same entry, this one waits, or without `wait` raises `filelock.Timeout`.
    """
    root = Path(datasets.config.HF_DATASETS_CACHE).expanduser().absolute() / "wholebatch"
    folder = root / hashlib.sha256(json.dumps([_code_version(), key]).encode()).hexdigest()[:32]
    try:
        if (entry := _load(folder)) is None:
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock"), timeout=-1 if wait else 0):
                entry = _load(folder) or _build(folder, build)
    except TimeoutError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot write the prepared rows to {root}: {error.strerror or error}. Set HF_DATASETS_CACHE to a folder "
            "that you can write to, on a disk with room."
        ) from None
    return entry


def _load(folder: Path) -> tuple[Dataset, Any, list[str]] | None:
    """None unless the entry is whole. Its index is written last, and a cleaner may have removed other files since."""
    try:
        index = json.loads((folder / "index.json").read_bytes())
        shards = [Dataset.from_file(str(folder / name)) for name in index["files"]] or [Dataset.from_dict({})]
    except (OSError, ValueError):
        return None
    dataset = datasets.concatenate_datasets(shards)
    return (dataset, index["value"], index["notices"]) if len(dataset) == index["rows"] else None


def _build(folder: Path, build: Callable[[Path], tuple[Dataset, Any]]) -> tuple[Dataset, Any, list[str]]:
    shutil.rmtree(folder, ignore_errors=True)  # What a killed process has left.
    folder.mkdir()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            dataset, value = build(folder)
        files = [str(Path(file["filename"]).relative_to(folder)) for file in dataset.cache_files]
        notices = list(dict.fromkeys(str(warning.message) for warning in caught if warning.category is Notice))
        index = {"files": files, "rows": len(dataset), "value": value, "notices": notices}
        (folder / "index.json").write_text(json.dumps(index))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return dataset, value, notices


@functools.cache
def _code_version() -> list[str]:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return [hashlib.sha256(sources).hexdigest(), sys.version, datasets.__version__, pa.__version__]
