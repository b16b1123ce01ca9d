"""Rows of any format as a query, its positives and its hard negatives."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset, List, Value

from wholebatch.data.tables import BadRow, Cells, Header, Table, as_list, as_text, is_blank
from wholebatch.data.tables.roles import PAIRS
from wholebatch.errors import notice

_FEATURES = {"query": Value("string"), "positives": List(Value("string")), "negatives": List(Value("string"))}
_LISTS = {"pos", "neg", "positives", "negatives", "negative", "positivepassages", "negativepassages", "hardnegatives"}
_BYTES_PER_TOKEN = 4


def _roles(header: Header) -> dict[str, str]:
    roles = header.roles(PAIRS, required=["query", "positive"])
    numbered = [name for name in header.columns if re.fullmatch(r"neg(ative)?[ _-]?\d+", name.strip(), re.I)]
    return roles | {f"negative_{at}": name for at, name in enumerate(numbered, 1) if name not in roles.values()}


def read_pairs(table: Table) -> Dataset:
    table.assign(_roles)

    def convert(row: Cells) -> dict[str, Any]:
        query = as_text(*row.named("query"))
        if not (positives := _texts(*row.named("positive"))):
            raise BadRow(f"{row.columns['positive']!r} is empty")
        negatives = [row.named(role) for role in row if role.startswith("negative")]
        against = [text for cell in negatives for text in _texts(*cell) if text not in positives]
        return {"query": query, "positives": positives, "negatives": against}

    dataset = table.convert(convert, _FEATURES)
    if several := (pc.list_value_length(dataset.data.column("positives")).to_numpy() > 1).sum():
        notice(f"{several:,} rows of {table.source} have several positives. Training takes the next one each epoch.")
    return dataset


def costs(dataset: Dataset, most_tokens: int, negatives: int | None) -> np.ndarray:
    """The bytes that a model reads of each row's query, first positive and first `negatives`, from Arrow's offsets."""

    def sizes(texts: Any) -> np.ndarray:
        return pc.binary_length(texts).to_numpy().clip(max=most_tokens * _BYTES_PER_TOKEN)

    def leading(lists: Any, count: int | None) -> np.ndarray:
        offsets = lists.offsets.to_numpy()
        before = np.concatenate([[0], sizes(lists.values).cumsum()])
        ends = offsets[1:] if count is None else np.minimum(offsets[1:], offsets[:-1].astype(np.int64) + count)
        return before[ends] - before[offsets[:-1]]

    return np.concatenate(
        [
            sizes(rows["query"]) + leading(rows["positives"], 1) + leading(rows["negatives"], negatives)
            for rows in dataset.data.table.to_batches()
        ]
    )


def _texts(cell: Any, column: str) -> list[str]:
    # A CSV cell can spell a list, but so can an answer such as "[1, 2]". The column's name decides.
    items = [cell] if isinstance(cell, str) and re.sub(r"[\W_]", "", column.lower()) not in _LISTS else None
    return [_passage(item, column) for item in items or as_list(cell, column) if not is_blank(item)]


def _passage(item: Any, column: str) -> str:
    """A text, or Tevatron's passage with a title."""
    if not isinstance(item, Mapping):
        return as_text(item, column)
    if "text" not in item:
        raise BadRow(f"a passage in {column!r} has no 'text'")
    title, text = (as_text(item.get(key), f"{column}.{key}", blank_ok=True) for key in ("title", "text"))
    return as_text(f"{title} {text}" if title.strip() else text, column)


def rotate(texts: list[str], count: int | None, epoch: int) -> list[str]:
    """`count` of the texts, going on in each epoch from where the one before stopped."""
    if count is None or count >= len(texts):
        return texts
    return [texts[(epoch * count + index) % len(texts)] for index in range(count)]
