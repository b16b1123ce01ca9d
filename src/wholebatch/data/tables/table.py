"""The rows of one or more files, and their conversion into what a recipe trains on."""

import bisect
import functools
import hashlib
import inspect
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, Value, concatenate_datasets
from datasets.fingerprint import Hasher
from filelock import Timeout

from wholebatch._errors import InputError, notice
from wholebatch.data.tables import roles
from wholebatch.data.tables.cache import cached
from wholebatch.data.tables.parts import BATCH_BYTES, Part, Row
from wholebatch.data.tables.values import BadRow

BAD_ROWS_SHOWN = 3
_BATCH_ROWS = 512
_SHARD_ROWS, _MOST_SHARDS = 2048, 32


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
        [row] = part.rows(local, local + 1)
        if isinstance(row, BadRow):
            raise InputError(f"{self.where(index)}: {row}.")
        return self._complete(row)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the content in order. Moving, renaming or touching a file leaves it as it is."""
        return hashlib.sha256(b"".join(bytes.fromhex(part.digest) for part in self._parts)).hexdigest()[:32]

    def where(self, index: int) -> str:
        """The row's place for a message, such as "train.jsonl, line 7"."""
        part, local = self._locate(index)
        return f"{part.name}, {part.place(local)}"

    def folder(self, index: int) -> Path:
        """The folder that relative paths in this row start from."""
        return self._locate(index)[0].folder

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
        left_out: str = "",
        key: Any = None,
    ) -> Dataset:
        """`[{**fn(row), "row": i} for i, row in enumerate(self)]`, as a memory-mapped data set with `features`.

        `fn` raises `BadRow` for a faulty row. It returns None to leave one out, and a notice ends with `left_out`.
        `finish` gets `fn`'s results a batch at a time and returns one result, or None, for each.
        `columns` are the only ones that `fn` needs, so that others, such as images, need not be read.

        The result is cached, so the functions may not run: what they count must go into a column. The cache knows them
        by their pickles and their modules' source. Whatever else they depend on belongs in `key`.
        """
        schema = Features({**features, "row": Value("int64")})
        sources = [_source(function) for function in (fn, finish) if function]
        recipe = Hasher.hash([fn, finish, sources, str(schema), skip_bad_rows, sorted(columns or ()), key])
        content = Hasher.hash(json.dumps([part.key for part in self._parts]))

        def build(indices: range, folder: Path) -> tuple[Dataset, Any]:
            bad: list[tuple[int, str]] = []

            def convert(batch: pa.Table) -> pa.Table:
                kept, numbers = {}, batch["row"].to_pylist()
                for index, row in zip(numbers, self._rows(numbers[0], numbers[-1] + 1, columns), strict=True):
                    try:
                        if isinstance(row, BadRow):
                            raise row
                        if (result := fn(self._complete(row))) is not None:
                            kept[index] = result
                    except BadRow as why:
                        if not skip_bad_rows:
                            message = f"{self._describe(index, str(why))} Mend the row, or pass --skip-bad-rows."
                            raise InputError(message) from None
                        bad.append((index, str(why)))
                results = finish(list(kept.values())) if finish and kept else kept.values()
                numbered = [{**x, "row": index} for index, x in zip(kept, results, strict=True) if x is not None]
                return pa.Table.from_pylist(numbered, schema.arrow_schema)

            options = {"features": schema, "cache_file_name": str(folder / "rows.arrow"), "new_fingerprint": recipe}
            source = Dataset.from_dict({"row": np.array(indices)}).with_format("arrow")
            dataset = source.map(convert, batched=True, batch_size=self._batch_rows, desc="Preparing rows", **options)
            return dataset.with_format(None), [len(bad), bad[:BAD_ROWS_SHOWN]]

        def shard(start: int, wait: bool) -> tuple[Dataset, Any, list[str]]:
            indices = range(len(self))[start : start + size]
            return cached([content, recipe, str(indices)], functools.partial(build, indices), wait=wait)

        # Launches that convert the same rows at once share the work: each first builds the shards that no other has.
        size, built = max(_SHARD_ROWS, -(-len(self) // _MOST_SHARDS)), {}
        starts = range(0, len(self), size)
        with suppress(InputError):  # An earlier shard's error comes first.
            for start in starts[: len(starts) * (len(starts) > 1)]:
                with suppress(Timeout):
                    built[start] = shard(start, wait=False)
        shards, faults, notices = zip(*(built.get(start) or shard(start, wait=True) for start in starts), strict=True)
        for text in dict.fromkeys(itertools.chain(*notices)):
            notice(text)
        shown = [self._describe(*fault) for _, some in faults for fault in some]
        dataset, skipped = concatenate_datasets(list(shards)), sum(count for count, _ in faults)
        self.report_skipped(skipped, len(self), shown, "as bad")
        if left_out and (count := len(self) - skipped - len(dataset)):
            notice(f"{count:,} of {len(self):,} rows in {self.source} {left_out}.")
        return dataset

    def report_skipped(self, count: int, total: int, examples: Sequence[str], why: str) -> None:
        """The examples may quote the data, so they stay off the notice's first line, which the report shows."""
        if count == total:
            raise InputError(f"Every row of {self.source} is bad. {examples[0]}")
        if count:
            summary = f"Skipped {count:,} of {len(self):,} rows in {self.source} {why}."
            notice("\n  ".join([summary, *examples[:BAD_ROWS_SHOWN]]))

    @functools.cached_property
    def _batch_rows(self) -> int:
        """As many rows as take a few megabytes, in the part whose rows are largest."""
        largest = max(part.dataset.data.nbytes // len(part) for part in self._parts if len(part))
        return max(1, min(_BATCH_ROWS, 4 * BATCH_BYTES // max(1, largest)))

    def _rows(self, start: int, stop: int, columns: Collection[str] | None) -> Iterator[Row | BadRow]:
        while start < stop:
            part, local = self._locate(start)
            names = [name for name in part.columns if self._spelling[name] in (columns or ())]
            yield from (rows := part.rows(local, local + stop - start, names))
            start += len(rows)

    def _describe(self, index: int, why: str) -> str:
        return f"{self.where(index)}: {why.removesuffix('.')}."

    def _locate(self, index: int) -> tuple[Part, int]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]

    def _complete(self, row: Row) -> Row:
        return dict.fromkeys(self.columns) | {self._spelling[name]: value for name, value in row.items()}


def _source(function: Callable[..., Any]) -> str:
    """The text of the function's module, where it has one."""
    with suppress(OSError, TypeError):
        return inspect.getsource(inspect.getmodule(function))  # type: ignore[arg-type]
    return ""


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
