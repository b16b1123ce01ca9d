"""The images of a table. They stay where they are, and workers read them when they are needed."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset
from PIL import Image

from wholebatch._errors import InputError
from wholebatch.data import images
from wholebatch.data.tables import Table
from wholebatch.data.truncation import Gather

_CHECKED_TOGETHER = 4096


class ImageColumns:
    """`columns` are the table's columns of images. An image is named by its row and its side, an index into those."""

    def __init__(self, table: Table, columns: Sequence[str], workers: Executor) -> None:
        self.table, self.columns, self._workers = table, list(columns), workers

    def checked(self, dataset: Dataset, gather: Gather, skip_bad_rows: bool) -> tuple[Dataset, np.ndarray]:
        """`dataset` with a hash of each image in `image_id_0` and so on, and which of its rows are sound.

        Every image is decoded, so that a bad one cannot end a run hours after its start.
        """
        ids, sound = np.zeros((len(self.columns), len(dataset)), np.int64), np.ones(len(dataset), bool)
        shown: list[str] = []

        def check(rows: list[int], worker: int, workers: int) -> list[list[int] | str]:
            return list(self._workers.map(self._check, rows[worker::workers]))

        for start in range(0, len(dataset), _CHECKED_TOGETHER):
            rows = dataset[start : start + _CHECKED_TOGETHER]["row"]
            everyone = gather(partial(check, rows))
            for offset in range(len(rows)):
                found = everyone[offset % len(everyone)][offset // len(everyone)]
                if not isinstance(found, str):
                    ids[:, start + offset] = found
                elif skip_bad_rows:
                    sound[start + offset] = False
                    shown.append(found)
                else:
                    raise InputError(f"{found} Mend the row, or pass --skip-bad-rows.")
        self.table.report_skipped(int((~sound).sum()), len(sound), shown, "for their images")
        for side, column in enumerate(ids):
            dataset = dataset.add_column(f"image_id_{side}", column)
        return dataset, sound

    def each(self, wanted: Mapping[int, Mapping[int, int]], take: Callable[[int, Image.Image], None]) -> None:
        """Call `take(wanted[row][side], picture)` for all that are wanted, in the workers."""

        def load(row: int) -> None:
            cells = self._cells(row)
            for side, key in wanted[row].items():
                with self._naming(row, cells, side):
                    picture = images.decode(images.read(cells[side], self.table.folder(row)))
                take(key, picture)

        list(self._workers.map(load, wanted))

    def _check(self, row: int) -> list[int] | str:
        """The ids of the row's images, or what is wrong with them."""
        cells, ids = self._cells(row), []
        try:
            for side, cell in enumerate(cells):
                with self._naming(row, cells, side):
                    content = images.read(cell, self.table.folder(row))
                    images.decode(content, least=1)
                ids.append(int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True))
        except InputError as error:
            return str(error)
        return ids

    def _cells(self, row: int) -> list[Any]:
        record = self.table[row]
        return [record[column] for column in self.columns]

    @contextmanager
    def _naming(self, row: int, cells: Sequence[Any], side: int) -> Iterator[None]:
        try:
            yield
        except images.BadImage as why:
            what, cell = repr(self.columns[side]), cells[side]
            if isinstance(cell, str) and cell.strip():
                what += f" ({cell[:200] if '://' in cell else self.table.folder(row) / cell[:200]})"
            raise InputError(f"{self.table.where(row)}: {what} {why}.") from None
