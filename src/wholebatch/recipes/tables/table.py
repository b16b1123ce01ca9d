"""The rows of one or more files, and their conversion into what a recipe trains on."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, Value

from wholebatch._errors import InputError, notice
from wholebatch.recipes.tables import pages, roles, scratch
from wholebatch.recipes.tables.parts import Part, Row
from wholebatch.recipes.tables.values import BadRow

_BAD_ROWS_SHOWN = 3


class Table:
    """A list of dicts that lives on disk and knows where each came from. It can be sent to data-loader workers.

    A line that could not be parsed keeps its index, so that it cannot vanish unnoticed: reading it is an error.
    """

    def __init__(self, source: str, parts: Sequence[Part]) -> None:
        self.source = source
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
    ) -> Dataset:
        """`[{**fn(row), "row": i} for i, row in enumerate(self)]`, as a memory-mapped data set with `features`.

        `fn` returns None to leave a row out, which the caller should count, and raises `BadRow` for a faulty one.
        `finish` gets `fn`'s results a chunk at a time and returns one result, or None, for each.
        `columns` are the only ones that `fn` needs, so that others, such as images, need not be read.
        """
        bad = 0
        shown: list[str] = []

        def read(part: Part) -> Iterator[list[Row | BadRow]]:
            return part.chunks(columns and [name for name in part.columns if self._spelling[name] in columns])

        def chunks() -> Iterator[list[Row]]:
            nonlocal bad
            indices = itertools.count()
            for chunk in itertools.chain.from_iterable(map(read, self._parts)):
                kept = {}
                for row, index in zip(chunk, indices, strict=False):
                    try:
                        if isinstance(row, BadRow):
                            raise row
                        if (result := fn(self._complete(row))) is not None:
                            kept[index] = result
                    except BadRow as why:
                        if len(shown) < _BAD_ROWS_SHOWN:
                            shown.append(f"{self.where(index)}: {str(why).removesuffix('.')}.")
                        if not skip_bad_rows:
                            raise InputError(f"{shown[0]} Mend the row, or pass --skip-bad-rows.") from None
                        bad += 1
                results = finish(list(kept.values())) if finish and kept else list(kept.values())
                yield [{**row, "row": index} for index, row in zip(kept, results, strict=True) if row is not None]

        dataset = scratch.write(chunks(), Features({**features, "row": Value("int64")}).arrow_schema)
        if bad == len(self):
            raise InputError(f"Every row of {self.source} is bad. {shown[0]}")
        if bad:
            notice("\n  ".join([f"Skipped {bad:,} of {len(self):,} rows in {self.source} as bad, such as:", *shown]))
        return dataset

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
