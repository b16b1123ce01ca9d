"""The files in a folder: which hold data, and which a run has written."""

import json
import mimetypes
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from wholebatch.data.tables import workbooks
from wholebatch.data.tables.text_files import unpacked_name
from wholebatch.errors import InputError

TABLES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet")
_ABOUT = re.compile(r"(readme|licen[cs]e)(\.(md|txt))?|dataset_infos?\.json|state\.json", re.IGNORECASE)
_OUTPUT = re.compile(
    r"run\.json|(metrics|eval)\.jsonl|report\.html|checkpoints|model|merged|best|wandb|tensorboard|(kept|failed)-\d+"
)


def suffix(path: Path) -> str:
    return Path(unpacked_name(path)).suffix


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    marks = [["dataset_dict.json"], ["dataset_info.json", "state.json"]]
    return any(all((folder / name).is_file() for name in names) for names in marks)


def contents(folder: Path) -> list[Path]:
    """The files that could hold rows. `os.walk` would pass over a folder that it cannot enter, and its rows with it."""
    found = []
    for path in filterfalse(_is_output, folder.iterdir()):
        if path.name.startswith((".", "~$")) or _ABOUT.fullmatch(path.name):
            continue
        if not path.is_dir():
            found += [] if (mimetypes.guess_type(path.name)[0] or "").startswith("image/") else [path]
        elif not path.name.startswith(("__", "lost+found")):
            found += [path] if path.is_symlink() or is_saved(path) else contents(path)
    return found


def data_files(files: list[Path]) -> list[Path]:
    """Beside a table, a workbook of the same name is what it was exported from, and a .txt file is a note."""
    saved, files = list(filter(is_saved, files)), [path for path in files if not path.is_dir()]
    tables = [path for path in files if suffix(path) in TABLES and path.name != "config.json"]
    stems = set(map(_stem, tables))
    books = [path for path in files if suffix(path) in workbooks.SUFFIXES and _stem(path) not in stems]
    return in_order([*tables, *books] or saved or [path for path in files if suffix(path) == ".txt"])


def require_distinct(files: list[Path]) -> None:
    stems: dict[Path, Path] = {}
    for path in files:
        if (twin := stems.setdefault(_stem(path), path)) != path:
            raise InputError(f"{twin} and {path} may be the same data twice. Name the files to read, not the folder.")


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted as people number their files: part-2 before part-10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path))


def belongs_to_run(path: Path) -> bool:
    return _holds_run(path) or any(map(_is_output, (path, *path.parents)))


def _stem(path: Path) -> Path:
    return path.with_name(path.name[: len(Path(unpacked_name(path)).stem)])


def _is_output(path: Path) -> bool:
    """Whether a training command wrote it, as when its `--out` lies in the folder of its data."""
    return bool(_OUTPUT.fullmatch(path.name)) and _holds_run(path.parent)


def _holds_run(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError), (folder / "run.json").open("rb") as file:
        return json.loads(file.read(1 << 22)).keys() >= {"format", "identity", "finished"}
    return False
