"""Rows of a caption and an image, or of a caption, two images and how much each was preferred."""

import re
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, List, Value

from wholebatch.data.image_columns import ImageColumns
from wholebatch.data.meaning import NEGATIVES, WEIGHTS, choose, refuse_marks
from wholebatch.data.tables import BadRow, Cells, Table, as_flag, as_number, as_text, is_blank
from wholebatch.data.tables.roles import CAPTIONS, PREFERENCES
from wholebatch.data.truncation import Gather
from wholebatch.errors import InputError
from wholebatch.losses.identity import text_id

_COUNT = "num_example_per_prompt"
_FEATURES = {
    "caption": Value("string"),
    "caption_id": Value("int64"),
    "label": List(Value("float64")),
    "count": Value("float64"),
}
_MARKS = rf"{WEIGHTS}|{NEGATIVES}"
_LABELS = r"labels?|relevance|relevant|(is)?match"
_ROUNDING = 1.5e-3  # Thirds may be written 0.333 and 0.666.


class CaptionedImages(NamedTuple):
    """A table's valid rows, each with its `caption` and the ids from `ImageColumns.checked`."""

    rows: Dataset
    image_columns: ImageColumns


def read_captions(table: Table, workers: Executor, gather: Gather) -> CaptionedImages:
    table.assign(lambda header: choose(header, CAPTIONS, list(CAPTIONS), f"{_MARKS}|{_LABELS}"))
    image_columns = ImageColumns(table, ["image"], workers)

    def convert(row: Cells) -> dict[str, str]:
        refuse_marks(row)
        return {"caption": as_text(*row.named("caption"))}

    rows = table.convert(convert, {"caption": Value("string")}, roles=table.roles - {"image"})
    rows, valid = image_columns.checked(rows, gather)
    return CaptionedImages(rows if valid.all() else rows.select(valid.nonzero()[0]), image_columns)


def read_preferences(table: Table, workers: Executor, gather: Gather) -> CaptionedImages:
    """From Pick-a-Pic's columns. The rows also have `label` and `weight`."""
    sides = ["jpg_0", "jpg_1"]
    table.assign(lambda header: choose(header, PREFERENCES, ["caption", *sides, "label_0", "label_1"], _MARKS))
    image_columns = ImageColumns(table, sides, workers)

    def convert(row: Cells) -> dict[str, Any] | None:
        refuse_marks(row)
        given = {role: row.named(role) for role in row}
        optional = {role: cell for role, cell in given.items() if not is_blank(cell[0])}
        if "has_label" in optional and not as_flag(*optional["has_label"]):
            return None
        caption = as_text(*given["caption"])
        count = _count(*optional[_COUNT]) if _COUNT in optional else 0.0
        label = _label(given["label_0"], given["label_1"])
        return {"caption": caption, "caption_id": text_id(caption), "label": label, "count": count}

    why = "have no label, and are left out"
    rows = table.convert(convert, _FEATURES, roles=table.roles - {*sides}, left_out=why)
    if not len(rows):
        raise InputError(f"{table.source} has no row with a label: 'has_label' is false in all.")
    rows, valid = image_columns.checked(rows, gather)
    _, caption = np.unique(rows.data["caption_id"].to_numpy(), return_inverse=True)
    stated, counted = rows.data["count"].to_numpy(), np.bincount(caption, weights=valid)[caption]
    rows = rows.add_column("weight", 1 / np.where(stated > 0, stated, counted.clip(min=1)))
    return CaptionedImages(rows if valid.all() else rows.select(valid.nonzero()[0]), image_columns)


def _count(cell: Any, column: str) -> float:
    if isinstance(cell, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text := cell.strip()):
        raise BadRow(f"{column!r} is {text!r}, which is ambiguous: write {text.replace('.', '')} or {float(text):g}")
    if (count := as_number(cell, column)) < 1:
        raise BadRow(f"{column!r} must be at least 1, but is {count:g}")
    return count


def _label(first: tuple[Any, str], second: tuple[Any, str]) -> list[float]:
    label = [as_number(*first), as_number(*second)]
    if min(label) < 0 or abs(sum(label) - 1) > _ROUNDING:
        wanted = "must not be negative" if min(label) < 0 else "must sum to 1"
        raise BadRow(f"{first[1]!r} and {second[1]!r} {wanted}, but are {label[0]:g} and {label[1]:g}")
    return [part / sum(label) for part in label]
