"""The rows of one or more files, and their conversion into what a recipe trains on."""

import bisect
import functools
import hashlib
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, Value

from wholebatch._errors import InputError, notice
from wholebatch.data.tables import pages, roles, scratch
from wholebatch.data.tables.parts import Part, Row
from wholebatch.data.tables.values import BadRow

_BAD_ROWS_SHOWN = 3

Gather = Callable[[Callable[[int, int], Any]], list[Any]]
"""`gather(work)` equals `[work(worker, workers) for worker in range(workers)]`, wherever each of them runs."""


def alone(work: Callable[[int, int], Any]) -> list[Any]:
    return [work(0, 1)]


@dataclass
class _Converted:
    """What came of some consecutive rows."""

    rows: pa.Table
    bad: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[tuple[type[Warning], str]] = field(default_factory=list)
    error: InputError | None = None


class Table:
    """A list of dicts that lives on disk and knows where each came from. It can be sent to data-loader workers.

    A line that could not be parsed keeps its index, so that it cannot vanish unnoticed: reading it is an error.
    """

    def __init__(self, source: str, parts: Sequence[Part]) -> None:
        self.source = source
        self.files = [file for part in parts for file in part.files]
        """The local files that were read."""
        self._parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        self._spelling = _spellings(parts)
        self.columns: list[str] = list(dict.fromkeys(self._spelling.values()))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        """The row, with every column as a key and None for those it lacks. Images are not decoded."""
        part, local = self._locate(index)
        row = part.row(local)
        if isinstance(row, BadRow):
            raise InputError(f"{self.where(index)}: {row}.")
        return self._complete(row)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the content in order. Moving, renaming or touching a file leaves it as it is."""
        return hashlib.sha256(b"".join(part.digest() for part in self._parts)).hexdigest()[:32]

    def where(self, index: int) -> str:
        """The row's place for a message, such as "train.jsonl, line 7"."""
        part, local = self._locate(index)
        return f"{part.name}, {part.place(local)}"

    def folder(self, index: int) -> Path:
        """The folder that relative paths in this row start from."""
        return self._locate(index)[0].folder

    def release(self) -> None:
        """Stop what has been read from counting as this process's memory."""
        pages.release(part.arrow for part in self._parts)

    def roles(
        self, usual: Mapping[str, Sequence[str]], chosen: str | None, required: Collection[str]
    ) -> dict[str, str]:
        """The column of each role that has one: as `chosen` (the `--columns` text) says, else its first usual name.

        Case, spaces, dashes and underscores do not matter. No column gets a second role through a usual name.
        """
        return roles.assign(self.source, self.columns, usual, chosen, required)

    def convert(
        self,
        fn: Callable[[Row], Row | None],
        features: Mapping[str, Any],
        *,
        skip_bad_rows: bool = False,
        finish: Callable[[list[Row]], Sequence[Row | None]] | None = None,
        columns: Collection[str] | None = None,
        gather: Gather = alone,
    ) -> Dataset:
        """`[{**fn(row), "row": i} for i, row in enumerate(self)]`, as a memory-mapped data set with `features`.

        `fn` returns None to leave a row out, which the caller should count, and raises `BadRow` for a faulty one.
        `finish` gets `fn`'s results a chunk at a time and returns one result, or None, for each.
        `columns` are the only ones that `fn` needs, so that others, such as images, need not be read.
        `gather` divides each chunk among workers that all make this call, and all get the same data set, notices and
        errors. Each then sees only some of the rows, so what `fn` counts must go into a column.
        """
        schema = Features({**features, "row": Value("int64")}).arrow_schema
        bad = 0
        shown: list[str] = []
        told: set[tuple[type[Warning], str]] = set()

        def convert(first: int, rows: list[Row | BadRow]) -> _Converted:
            done, kept = _Converted(schema.empty_table()), {}
            with warnings.catch_warnings(record=True) as caught:
                for index, row in enumerate(rows, first):
                    try:
                        if isinstance(row, BadRow):
                            raise row
                        if (result := fn(self._complete(row))) is not None:
                            kept[index] = result
                    except BadRow as why:
                        done.bad.append((index, str(why)))
                        if not skip_bad_rows:
                            done.error = InputError(f"{describe(*done.bad[0])} Mend the row, or pass --skip-bad-rows.")
                    except InputError as error:
                        done.error = error
                    if done.error:
                        break
                try:  # Even after a fault, since one in an earlier row comes first.
                    results = finish(list(kept.values())) if finish and kept else list(kept.values())
                    numbered = [{**x, "row": index} for index, x in zip(kept, results, strict=True) if x is not None]
                    done.rows = pa.Table.from_pylist(numbered, schema)
                except InputError as error:
                    done.error = error
            done.warnings = [(warning.category, str(warning.message)) for warning in caught]
            return done

        def describe(index: int, why: str) -> str:
            return f"{self.where(index)}: {why.removesuffix('.')}."

        def chunks() -> Iterator[pa.Table]:
            nonlocal bad
            for pieces in self._map(convert, columns, gather):
                for piece in pieces:
                    for category, message in piece.warnings:
                        if (category, message) not in told:
                            told.add((category, message))
                            warnings.warn(message, category, stacklevel=1)
                    if piece.error:
                        raise piece.error
                    bad += len(piece.bad)
                    shown.extend(describe(*fault) for fault in piece.bad[: _BAD_ROWS_SHOWN - len(shown)])
                yield pa.concat_tables(piece.rows for piece in pieces)

        dataset = scratch.write(chunks(), schema)
        if bad == len(self):
            raise InputError(f"Every row of {self.source} is bad. {shown[0]}")
        if bad:
            notice("\n  ".join([f"Skipped {bad:,} of {len(self):,} rows in {self.source} as bad, such as:", *shown]))
        return dataset

    def _map(
        self, fn: Callable[[int, list[Row | BadRow]], Any], columns: Collection[str] | None, gather: Gather
    ) -> Iterator[list[Any]]:
        """For each chunk in turn, `fn(index of the first row, rows)` of every worker's run of it."""

        def measure(part: Part, names: list[str], start: int, worker: int, workers: int) -> tuple[int, int]:
            return part.chunk(start, scratch.CHUNK_ROWS * workers, names)

        def run(part: Part, names: list[str], first: int, chunk: range, worker: int, workers: int) -> Any:
            mine = chunk[len(chunk) * worker // workers : len(chunk) * (worker + 1) // workers]
            return fn(first + mine.start, part.rows(mine, names))

        mapped = 0
        for part, first in zip(self._parts, self._starts, strict=False):
            start, names = 0, [name for name in part.columns if self._spelling[name] in (columns or ())]
            while start < len(part):
                # The first worker decides, since equal rows can take other bytes in another machine's cache.
                stop, size = gather(functools.partial(measure, part, names, start))[0]
                yield gather(functools.partial(run, part, names, first, range(start, stop)))
                start, mapped = stop, mapped + size
                if mapped > pages.RELEASE_BYTES:
                    mapped = 0
                    self.release()

    def _locate(self, index: int) -> tuple[Part, int]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]

    def _complete(self, row: Row) -> Row:
        return dict.fromkeys(self.columns) | {self._spelling[name]: value for name, value in row.items()}


def _spellings(parts: Sequence[Part]) -> dict[str, str]:
    """Each column's name in the table: "Query" in one file is "query" in another, unless some file has both."""
    distinct: set[str] = set()
    for part in parts:
        names = sorted(map(roles.plain, part.columns))
        distinct.update(name for name, following in itertools.pairwise(names) if name == following)
    first: dict[str, str] = {}
    return {
        name: name if roles.plain(name) in distinct else first.setdefault(roles.plain(name), name)
        for part in parts
        for name in part.columns
    }
