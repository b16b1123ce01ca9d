"""What `--data` names: files, a glob, a folder or a hub data set, and which split of it."""

import difflib
import functools
import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Literal

import datasets
from datasets.exceptions import DatasetGenerationError

from wholebatch.data.tables import roles
from wholebatch.data.tables.parts import Part, open_file
from wholebatch.data.tables.table import Table
from wholebatch.errors import InputError, notice

_SPLITS = {"train": ("train", "training"), "eval": ("validation", "valid", "val", "dev", "eval", "evaluation", "test")}
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz)?$", re.IGNORECASE)
_OTHER_FILE = re.compile(r"\.(txt|gz|zip|zst|xlsx?|arrow|json\w*)$", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SAVED = ("dataset_info.json", "state.json")
_NOT_DATA = {*_SAVED, "dataset_infos.json"}
_OUTPUT = re.compile(
    r"run\.json|(metrics|eval)\.jsonl|report\.html|checkpoints|model|merged|best|wandb|tensorboard|(kept|failed)-\d+"
)

Opener = Callable[[Path], Part]


def read_table(
    source: str,
    *,
    split: Literal["train", "eval"] = "train",
    columns: str | None = None,
    skip_bad_rows: bool = False,
    wanted: Iterable[str] = roles.ALL_NAMES,
    headerless: tuple[str, str, str] | tuple[()] = (),
) -> Table:
    """The rows of a file, a glob, a folder, several of those joined by commas, or a hub data set.

    Where there are splits, `split` picks "train" or "eval" (validation, else dev, else test). `NAME:CONFIG` and
    `NAME:CONFIG:SPLIT` choose within a hub data set or a folder; `NAME::SPLIT` keeps the default configuration.

    The header of a CSV file is the first row that has a `wanted` name, or one from `columns`, the text of `--columns`.
    With `headerless`, a file whose first row has none and ends in a letter has no header, and those are the names of
    its first cell, the list of its middle cells and its last cell.
    """
    names = [source] if os.path.exists(os.path.expanduser(source)) else [name.strip() for name in source.split(",")]
    if not any(names):
        raise InputError("The name of the data is empty. Give a file, a folder or a hub data set.")
    named = {roles.plain(name) for name in [*wanted, *(name for _, name in roles.pairs(columns))] if name}
    opener = functools.partial(open_file, wanted=named, headerless=headerless)
    try:
        parts = [part for name in names if name for part in _open(name, split, opener, alone=len(names) == 1)]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or source}: {error.strerror}.") from None
    if not any(map(len, parts)):
        raise InputError(f"{source} has no rows.")
    for part in parts:
        if not len(part):
            notice(f"{part.name} has no rows.")
    return Table(source, parts, columns, skip_bad_rows)


def _open(source: str, split: str, opener: Opener, alone: bool) -> list[Part]:
    pattern = os.path.expanduser(source)
    if os.path.exists(pattern):
        return _local(Path(pattern), split, opener)
    with suppress(FileNotFoundError, NotADirectoryError):  # Another error says why the path only seems not to exist.
        os.stat(os.path.join(os.path.dirname(re.split(r"[*?\[:]", pattern)[0]), "."))
    if re.search(r"[*?\[]", source) and "://" not in source:
        matches = _in_order(list(map(Path, glob.glob(pattern, recursive=True))))
        matches = [path for path in matches if not (_holds_run(path) or any(map(_is_output, (path, *path.parents))))]
        files = [path for path in matches if path.is_file()]
        if not matches:
            raise InputError(f"No file matches {source}.")
        return [part for path in files or matches for part in _local(path, split, opener)]
    name, config, exact = [*pattern.split(":", 2), "", ""][:3]
    if os.path.isdir(name):
        return [_from_hub(name, config, exact, split)] if config else _folder(Path(name), split, opener, exact)
    if alone and _could_be_on_hub(name) and "://" not in source:
        return [_from_hub(name, config, exact, split)]
    if "://" in source:
        raise InputError(f"{source} is an address. Download the file, or name a hub data set as OWNER/NAME.")
    path = Path(pattern)
    close = difflib.get_close_matches(path.name, os.listdir(path.parent) if os.path.isdir(path.parent) else [], n=1)
    raise InputError(f"{source} does not exist." + (f" Did you mean {path.parent / close[0]}?" if close else ""))


def _could_be_on_hub(name: str) -> bool:
    in_local_folder = "/" in name and os.path.isdir(name.partition("/")[0])
    return bool(_HUB_NAME.fullmatch(name)) and not (
        _DATA_FILE.search(name) or _OTHER_FILE.search(name) or in_local_folder
    )


def _local(path: Path, split: str, opener: Opener) -> list[Part]:
    if path.is_dir():
        return _folder(path, split, opener)
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which can be read only once. Save the data to a file.")
    return [opener(path)]


def _folder(folder: Path, split: str, opener: Opener, exact: str = "") -> list[Part]:
    if (folder / "dataset_dict.json").is_file() or all((folder / name).is_file() for name in _SAVED):
        return [_from_disk(folder, split, exact)]
    by_split: dict[str, list[Path]] = {}
    for path in _in_order(_data_files(folder)):
        words = re.findall(r"[a-z]+", str(path.relative_to(folder)).lower())
        known = (word for word in words if word == exact or any(word in names for names in _SPLITS.values()))
        by_split.setdefault(next(known, ""), []).append(path)
    if not by_split:
        raise InputError(f"{folder} holds no JSON Lines, JSON, CSV, TSV or Parquet file.")
    unsplit = by_split.pop("", [])
    files = by_split[_choose(by_split, split, exact, str(folder))] if by_split or exact else unsplit
    if by_split and unsplit:
        notice(f"{folder}: {len(unsplit)} files that name no split are not read, such as {unsplit[0].name}.")
    stems: dict[Path, Path] = {}
    for path in files:
        if (twin := stems.setdefault(path.with_name(_DATA_FILE.sub("", path.name) or "_"), path)) != path:
            raise InputError(f"{twin} and {path} may be the same data twice. Name the files to read, not the folder.")
    if len(folders := {path.parent for path in files}) > 1:
        notice(f"{folder}: reading {len(files)} files from {len(folders)} of its folders as one data set.")
    return [opener(path) for path in files]


def _data_files(folder: Path) -> list[Path]:
    """`os.walk` would pass over a folder that it cannot enter, and its rows with it."""
    found = []
    for path in filterfalse(_is_output, folder.iterdir()):
        if path.is_dir() and not (path.is_symlink() or path.name.startswith((".", "__", "lost+found"))):
            found += _data_files(path)
        elif _DATA_FILE.search(path.name) and not path.name.startswith((".", "~$")) and path.name not in _NOT_DATA:
            found += [] if path.is_dir() else [path]
    return found


def _is_output(path: Path) -> bool:
    """Whether a training command wrote it, as when its `--out` lies in the folder of its data."""
    return bool(_OUTPUT.fullmatch(path.name)) and _holds_run(path.parent)


def _holds_run(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError), (folder / "run.json").open("rb") as file:
        return json.loads(file.read(1 << 22)).keys() >= {"format", "identity", "finished"}
    return False


def _in_order(paths: list[Path]) -> list[Path]:
    """Sorted as people number their files: part-2 before part-10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path))


def _choose(available: Collection[str], split: str, exact: str, source: str) -> str:
    wanted = [exact] if exact else _SPLITS[split]
    for name in wanted:
        if name in available:
            return name
    kind = repr(exact) if exact else {"train": "train", "eval": "validation, dev or test"}[split]
    if not available:
        raise InputError(f"{source} has no {kind} split: none of its files names a split.")
    example = f"{source}{':' if ':' in source else '::'}{next(iter(available))}"
    raise InputError(f"{source} has no {kind} split, only {', '.join(available)}. Choose one, as in {example}")


def _from_disk(folder: Path, split: str, exact: str) -> Part:
    try:
        stored = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise InputError(f"Cannot read the saved data set {folder}: {error}") from None
    if isinstance(stored, datasets.Dataset):
        return Part(str(folder), folder.absolute(), stored)
    name = _choose(list(stored), split, exact, str(folder))
    return Part(str(folder / name), folder.absolute(), stored[name])


def _from_hub(name: str, config: str, exact: str, split: str) -> Part:
    source = f"{name}:{config}" if config else name
    try:
        splits = datasets.load_dataset(name, config or None)
    except Exception as error:  # the hub client, its HTTP library and each file format raise their own kinds
        reason = str(error.__cause__ if isinstance(error, DatasetGenerationError) else error).strip().split("\n")[:2]
        raise InputError(
            f"{source} is not a file here, and loading it as a data set (NAME, NAME:CONFIG or NAME:CONFIG:SPLIT) "
            f"failed: {' '.join(reason)}"
        ) from None
    chosen = _choose(list(map(str, splits)), split, exact, source)
    return Part(f"{source} ({chosen})", Path(name).absolute() if os.path.isdir(name) else Path.cwd(), splits[chosen])
