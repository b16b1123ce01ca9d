"""The images of a table. They stay where they are, and workers read them when they are needed."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np
from datasets import Dataset
from PIL import Image

from wholebatch.data import images
from wholebatch.data.tables import BadRow, Cells, Table
from wholebatch.data.truncation import Gather
from wholebatch.errors import InputError

_CHECKED_TOGETHER = 4096


class ImageColumns:
    """`roles` are those of the table's images. An image is named by its row and its side, an index into those."""

    def __init__(self, table: Table, roles: Sequence[str], workers: Executor) -> None:
        self.table, self.roles, self._workers = table, list(roles), workers

    def checked(self, dataset: Dataset, gather: Gather) -> tuple[Dataset, np.ndarray]:
        """`dataset` with a hash of each image in `image_id_0` and so on, and which of its rows are valid.

        Every image is decoded, so that a bad one cannot end a run hours after its start.
        """
        ids, valid = np.zeros((len(self.roles), len(dataset)), np.int64), np.ones(len(dataset), bool)
        faults = []

        def check(rows: list[int], worker: int, workers: int) -> list[list[int] | str]:
            return list(self._workers.map(self._check, rows[worker::workers]))

        for start in range(0, len(dataset), _CHECKED_TOGETHER):
            rows = dataset[start : start + _CHECKED_TOGETHER]["row"]
            everyone = gather(partial(check, rows))
            for offset, row in enumerate(rows):
                found = everyone[offset % len(everyone)][offset // len(everyone)]
                if isinstance(found, str):
                    faults.append(self.table.reject(row, found))
                    valid[start + offset] = False
                else:
                    ids[:, start + offset] = found
        self.table.report_skipped(len(faults), len(valid), faults, "for their images")
        for side, column in enumerate(ids):
            dataset = dataset.add_column(f"image_id_{side}", column)
        return dataset, valid

    def each(self, wanted: Mapping[int, Mapping[int, int]], take: Callable[[int, Image.Image], None]) -> None:
        """Call `take(wanted[row][side], picture)` for all that are wanted, in the workers."""

        def load(row: int) -> None:
            cells = self.table[row]
            for side, key in wanted[row].items():
                try:
                    _, picture = self._open(row, cells, self.roles[side])
                except BadRow as why:
                    raise InputError(self.table.describe(row, str(why))) from None
                take(key, picture)

        list(self._workers.map(load, wanted))

    def _check(self, row: int) -> list[int] | str:
        """The ids of the row's images, or what is wrong with them."""
        cells = self.table[row]
        try:
            contents = (self._open(row, cells, role, least=1)[0] for role in self.roles)
            return [int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True) for content in contents]
        except BadRow as why:
            return str(why)

    def _open(self, row: int, cells: Cells, role: str, least: int | None = None) -> tuple[bytes, Image.Image]:
        """The content of an image's file, and its picture."""
        (cell, column), folder = cells.named(role), self.table.folder(row)
        try:
            content = images.read(cell, folder)
            return content, images.decode(content, least)
        except images.BadImage as why:
            is_path = isinstance(cell, str) and cell.strip()
            path = f" ({cell[:200] if '://' in cell else folder / cell[:200]})" if is_path else ""
            raise BadRow(f"{column!r}{path} {why}") from None
