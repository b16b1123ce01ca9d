"""Sets of moments, as sorted lists of disjoint `(start, end)` pairs."""

import bisect
from collections.abc import Iterable

Intervals = list[tuple[float, float]]


def union(intervals: Iterable[tuple[float, float]]) -> Intervals:
    merged: Intervals = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        elif end > start:
            merged.append((start, end))
    return merged


def within(intervals: Intervals, start: float, end: float) -> Intervals:
    """The part of `intervals` between `start` and `end`."""
    first = bisect.bisect_right(intervals, start, key=lambda interval: interval[1])
    last = bisect.bisect_left(intervals, end, key=lambda interval: interval[0])
    return [(max(a, start), min(b, end)) for a, b in intervals[first:last]]


def length(intervals: Intervals) -> float:
    return sum(end - start for start, end in intervals)
