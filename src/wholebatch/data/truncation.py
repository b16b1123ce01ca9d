"""Counting, before training, the texts that will be cut."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset

from wholebatch.errors import notice

_MOST_ROWS = 20_000  # Of a larger data set, a sample is counted.
_CHUNK = 256

Gather = Callable[[Callable[[int, int], Any]], list[Any]]
"""`gather(work)` equals `[work(worker, workers) for worker in range(workers)]`, wherever each of them runs."""


def count_truncated(
    dataset: Dataset, source: str, noun: str, limit: int, count: Callable[[Any], tuple[int, int]], gather: Gather
) -> None:
    """`count` gets some rows as columns, and returns how many of their texts are cut, and how many there are."""
    stride = max(1, -(-len(dataset) // _MOST_ROWS))

    def work(worker: int, workers: int) -> list[tuple[int, int]]:
        rows = range(0, len(dataset), stride)[worker::workers]
        return [count(dataset[rows[start : start + _CHUNK]]) for start in range(0, len(rows), _CHUNK)]

    counts = [pair for theirs in gather(work) for pair in theirs]
    if cut := sum(cut for cut, _ in counts):
        total, where = sum(total for _, total in counts), source if stride == 1 else f"a sample of {source}"
        notice(f"{cut:,} of {total:,} {noun} in {where} are longer than {limit} tokens, and are cut.")
