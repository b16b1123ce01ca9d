"""The sheets of an Excel or OpenDocument workbook. Every cell becomes text, as in a CSV file."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from wholebatch.data.tables import csv_files
from wholebatch.data.tables.text_files import Record
from wholebatch.errors import InputError

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def sheets(path: Path, wanted: Collection[str]) -> dict[str, bool]:
    """Whether each sheet that is not empty holds data: it is visible, and names two columns if any sheet does."""
    with _opened(path) as book:
        tops = {sheet.name: _top(_rows(book, path, sheet.name)) for sheet in book.sheets_metadata}
        hidden = {sheet.name for sheet in book.sheets_metadata if "hidden" in str(sheet.visible).lower()}
    ranks = {
        name: max(csv_files.rank(cells, wanted)[0] for cells in top.values())
        for name, top in tops.items()
        if top and name not in hidden
    }
    enough = min(2, max(ranks.values(), default=0))
    return {name: ranks.get(name, -1) >= enough for name, top in tops.items() if top}


def records(path: Path, sheet: str, wanted: Collection[str]) -> Iterator[Record]:
    with _opened(path) as book:
        rows = _rows(book, path, sheet)
    start = csv_files.header_start({at: csv_files.rank(cells, wanted) for at, cells in _top(rows).items()})
    below = ((f"row {at + 1}", cells) for at, cells in rows.items() if at >= start)
    return csv_files.with_header(below, f"{path}::{sheet}", titled=start > min(rows))


def _top(rows: dict[int, list[str]]) -> dict[int, list[str]]:
    return dict(itertools.islice(rows.items(), csv_files.SEARCHED_ROWS))


def _rows(book: Any, path: Path, name: str) -> dict[int, list[str]]:
    """The rows that are not empty, by their index. A cell that is merged down belongs to each of its rows."""
    knows_merges = path.suffix.lower() != ".ods"
    sheet = book.get_sheet_by_name(name, load_merged_cells=knows_merges)
    rows = [list(map(_text, cells)) for cells in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if knows_merges else ():
        for cells in rows[top + 1 : bottom + 1]:
            if any(cells):
                cells[left : left + 1] = rows[top][left : left + 1]
    margin = sheet.start[1] if sheet.start else 0
    return {at: cells[margin:] for at, cells in enumerate(rows) if any(map(str.strip, cells))}


def _text(cell: Any) -> str:
    if isinstance(cell, float):  # Excel keeps every number as one, and shows 15 digits.
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    return str(cell).upper() if isinstance(cell, bool) else str(cell)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file:
            yield CalamineWorkbook.from_filelike(file)
    except CalamineError as error:
        raise InputError(f"Cannot read the workbook {path}: {error}. Save it again as .xlsx or as CSV.") from None
