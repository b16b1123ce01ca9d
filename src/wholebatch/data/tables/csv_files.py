"""Finds the delimiter, the header and the rows of a CSV or TSV file. Every cell stays text."""

import contextlib
import csv
import io
import itertools
import json
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from wholebatch._errors import InputError, notice
from wholebatch.data.tables import limits
from wholebatch.data.tables.decoding import Record, lines, open_text
from wholebatch.data.tables.values import show

_DELIMITERS = ",\t;|"
# Above a single column's name: comments, or lines of several words and then an empty one.
_TITLE_BLOCK = re.compile(r'\n*(?:(?:#.*\n)+\n*|(?:(?=.* ).+\n){1,5}(?:(?:"")?\n)+)(?=\w+\n)')
_SAMPLE_SIZE, _SAMPLE_ROWS, _TITLE_ROWS = 1 << 20, 200, 20

_Rows = Iterator[tuple[str, list[str] | str]]


class _Layout(NamedTuple):
    delimiter: str
    titles: int  # rows above the header, empty ones aside
    spaced: bool = False  # typed as `a, b`


def records(path: Path, encoding: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.ROW_SIZE))
    with open_text(path, encoding) as file:
        layout = _layout(file.read(_SAMPLE_SIZE), "\t" if ".tsv" in path.name.lower() else ",")
    literal = layout.delimiter == "\t" and _quotes_are_text(path, encoding)
    with open_text(path, encoding) as file:
        rows = _rows(
            lines(file, path),
            path,
            delimiter=layout.delimiter,
            skipinitialspace=layout.spaced,
            quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        )
        titles = list(itertools.islice(rows, layout.titles))
        for place, header in itertools.islice(rows, 1):
            if isinstance(header, str):
                raise InputError(f"{path}, {place}: {header}.")
            if titles:
                notice(f"{path}: the header is taken from {place}, and the text above it is skipped as a title.")
            yield from _below(header, _names(header, f"{path}, {place}"), rows, path)


def comma_separated(path: Path, encoding: str) -> _Rows:
    """The place and the cells of every row, or why it has none, for a file that is known to lack a header."""
    with open_text(path, encoding) as file:
        yield from _rows(lines(file, path), path)


def _below(header: list[str], names: list[str], rows: _Rows, path: Path) -> Iterator[Record]:
    for place, cells in rows:
        if isinstance(cells, str):
            yield Record(place, fault=cells)
        elif cells == header and len(names) > 1:
            notice(f"{path}: rows that repeat the header are skipped.")
        elif _filled(cells[len(names) :]):
            fix = "put quotes around a cell that holds the delimiter"
            yield Record(place, fault=f"it has {len(cells)} cells and the header has {len(names)}: {fix}")
        else:
            row = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
            yield Record(place, json.dumps(row, ensure_ascii=False))


def _rows(source: Iterable[str], path: Path, **dialect: Any) -> _Rows:
    """The place of each row that is not empty, and its cells or why they cannot be told apart."""
    first, size = 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in source:
            size += len(line)
            if size > limits.ROW_SIZE:
                raise limits.too_large(f"{path}, line {first}", "Is a closing quote missing?")
            yield line

    reader = csv.reader(measured(), strict=True, **dialect)
    while True:
        first, size = reader.line_num + 1, 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            place = f"line {first}" if reader.line_num == first else f"lines {first} to {reader.line_num}"
            yield place, 'its quotes do not pair up: close each quoted cell, and write "" for a quote inside one'
        else:
            if _filled(cells):
                yield f"line {first}", cells


def _names(header: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{where}: the header names {show(name)} {count} times. Give each column its own name.")
    return names


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _layout(sample: str, usual: str) -> _Layout:
    """The delimiter under which the most rows are as wide as the header, else a single column."""
    declared = re.match(r'"?sep=(.)"?\n', sample)  # Excel's convention
    delimiters = declared[1] if declared else usual + _DELIMITERS.replace(usual, "")
    parsed = {delimiter: _sample_rows(sample, delimiter) for delimiter in delimiters}
    tables = [table for delimiter, rows in parsed.items() if (table := _as_table(rows, delimiter))]
    if tables:
        return max(tables, key=lambda table: table[0])[1]
    # A single column has no delimiter to detect, and its commas are text.
    whole = (delimiter for delimiter, rows in parsed.items() if not any(_filled(row[1:]) for row in rows))
    delimiter = next(whole, delimiters[0])
    title = _TITLE_BLOCK.match(sample)
    return _Layout(delimiter, len(_sample_rows(title[0], delimiter)) if title else int(bool(declared)))


def _sample_rows(sample: str, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):
        rows.extend(
            itertools.islice(filter(_filled, csv.reader(io.StringIO(sample), delimiter=delimiter)), _SAMPLE_ROWS)
        )
    return rows


def _as_table(rows: list[list[str]], delimiter: str) -> tuple[tuple[float, int], _Layout] | None:
    """How much these rows look like a table of several columns, and its layout."""
    if not rows:
        return None
    width = statistics.median_high(len(_filled(row)) for row in rows)
    titles = next((number for number, row in enumerate(rows[:_TITLE_ROWS]) if not _is_title(row, width)), None)
    if titles is None:
        return None
    header, below = rows[titles], rows[titles + 1 :]
    agreement = sum(len(row) == len(header) for row in below) / max(len(below), 1)
    named = all(len(cell) <= 64 and not set(cell) & set(_DELIMITERS + "\n") for cell in header)
    spaced = all(cell.startswith(" ") for cell in header[1:])
    # Commas in a single column of prose can look like a table under a title.
    prose = any(cell.endswith((".", "?", "!")) for cell in header) or (spaced and rows[0][0].isidentifier())
    if titles and (prose or not named or agreement < 0.5):
        return None
    return (named + agreement + (titles == 0) / 2, len(header)), _Layout(delimiter, titles, spaced)


def _is_title(row: list[str], width: int) -> bool:
    cells = _filled(row)
    if len(cells) < 2 or cells[0].endswith(":") or cells[0].startswith("# "):
        return True
    unnamed_index = not row[0].strip()
    return len(cells) + unnamed_index < width and not all(cell.isidentifier() for cell in cells)


def _quotes_are_text(path: Path, encoding: str) -> bool:
    """Whether a TSV file was written by joining cells with tabs: its quotes do not pair up, but its tabs line up."""
    with open_text(path, encoding) as file:
        if len({line.count("\t") for line in lines(file, path) if "\t" in line}) > 1:
            return False
    with open_text(path, encoding) as file:
        rows = _rows(lines(file, path), path, delimiter="\t")
        try:
            return any(isinstance(cells, str) for _, cells in rows)
        except InputError:  # a lone quote swallowed more than a row may hold
            return True
