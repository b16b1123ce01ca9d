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
from wholebatch.recipes.tables import limits
from wholebatch.recipes.tables.decoding import Record, lines, open_text
from wholebatch.recipes.tables.values import show

_DELIMITERS = ",\t;|"
_SAMPLE_SIZE, _SAMPLE_ROWS, _TITLE_ROWS = 1 << 20, 200, 20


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
            if titles:
                notice(f"{path}: the header is taken from {place}, and the text above it is skipped as a title.")
            yield from _below(header, _names(header, f"{path}, {place}"), rows, path)


def _below(
    header: list[str] | str, names: list[str], rows: Iterator[tuple[str, list[str] | str]], path: Path
) -> Iterator[Record]:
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


def _rows(source: Iterable[str], path: Path, **dialect: Any) -> Iterator[tuple[str, list[str] | str]]:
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


def _names(header: list[str] | str, where: str) -> list[str]:
    if isinstance(header, str):
        raise InputError(f"{where}: {header}.")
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
    if declared := re.match(r'"?sep=(.)"?\n', sample):  # Excel's convention
        delimiters, usual = declared[1], declared[1]
    else:
        delimiters = usual + _DELIMITERS.replace(usual, "")
    best, best_score = _Layout(usual, titles=int(bool(declared))), (0.0, 0)
    for delimiter in delimiters:
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):
            reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
            rows.extend(itertools.islice(filter(_filled, reader), _SAMPLE_ROWS))
        if not rows:
            continue
        width = statistics.median_high(len(_filled(row)) for row in rows)
        titles = sum(1 for _ in itertools.takewhile(lambda row: _is_title(row, width), rows))  # noqa: B023
        if titles >= min(len(rows), _TITLE_ROWS):
            continue
        header, below = rows[titles], rows[titles + 1 :]
        agreement = sum(len(row) == len(header) for row in below) / len(below) if below else 0.0
        named = all(len(cell) <= 64 and not set(cell) & set(_DELIMITERS + "\n") for cell in header)
        # Commas in a single column of prose can look like a table under a title, but not one with a tidy header.
        if titles and not (named and agreement >= 0.5 and not any(cell.endswith((".", "?", "!")) for cell in header)):
            continue
        if (score := (named + agreement + (titles == 0) / 2, len(header))) > best_score:
            spaced = re.search(rf"^{re.escape(f'{delimiter} '.join(header))}$", sample.replace('"', ""), re.MULTILINE)
            best, best_score = _Layout(delimiter, titles, spaced is not None), score
    return best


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
