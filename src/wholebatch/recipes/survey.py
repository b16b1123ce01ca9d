"""Counting, before training, the texts that will be cut."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset

from wholebatch._errors import notice

_MOST_ROWS = 20_000  # Of a larger data set, a sample is counted.


def survey(dataset: Dataset, source: str, noun: str, limit: int, count: Callable[[Any], tuple[int, int]]) -> None:
    """`count` gets some rows as columns, and returns how many of their texts are cut, and how many there are."""
    stride = max(1, -(-len(dataset) // _MOST_ROWS))
    counts = [count(rows) for rows in dataset.shard(stride, 0, contiguous=False).iter(256)]
    if cut := sum(cut for cut, _ in counts):
        total, where = sum(total for _, total in counts), source if stride == 1 else f"a sample of {source}"
        notice(f"{cut:,} of {total:,} {noun} in {where} are longer than {limit} tokens, and are cut.")
