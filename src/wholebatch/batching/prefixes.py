"""Planning for rows that begin alike, where a pass runs their common tokens once."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from wholebatch.batching.plan import Limits

_REPEAT = 1 / 4  # What a shared token still costs each further row: attention has a copy of it for each.
_WORTHWHILE = 1 / 32  # Of all tokens. Below this, passes of rows of similar length gain as much.


def worth_sharing(common: Any, length: Any) -> Any:
    """Whether a row leaves that many first tokens to another. Fewer save less than copying its keys and values costs.

    It takes numbers or tensors.
    """
    return (common >= 4) & (64 * common >= length)


def _common(first: list[int], second: list[int]) -> int:
    """How many ids two rows begin with in common, found by bisection so that no Python runs for each id."""
    return bisect_left(range(1, min(len(first), len(second)) + 1), True, key=lambda end: first[:end] != second[:end])


class Prefixes:
    """Rows in the order of their ids, in which those with a common prefix are neighbours."""

    def __init__(self, ids: Sequence[list[int]]) -> None:
        self._order = sorted(range(len(ids)), key=ids.__getitem__)
        self._lengths = [len(ids[row]) for row in self._order]
        pairs = pairwise(ids[row] for row in self._order)
        commons = zip([0, *(_common(*pair) for pair in pairs)], self._lengths, strict=True)
        self._shared = [common * worth_sharing(common, length) for common, length in commons]
        self.common = sorted(self._shared)[len(ids) // 4]
        """How many tokens most rows have in common with their neighbour."""
        self.worthwhile = sum(self._shared) >= max(1, _WORTHWHILE * sum(self._lengths))

    def plan(self, limits: Limits) -> list[tuple[list[int], int]]:
        """The rows and the cost of each pass, dearest first: as few as the limits allow, and about equally full."""
        passes = self._cut(limits.rows, limits.tokens)
        low, high = 0.0, min(limits.tokens, max(cost for _, cost in passes))
        while high - low > 1 + high / 64:
            middle = (low + high) / 2
            if len(tighter := self._cut(limits.rows, middle)) <= len(passes):
                passes, high = tighter, middle
            else:
                low = middle
        return sorted(((sorted(rows), math.ceil(cost)) for rows, cost in passes), key=lambda item: -item[1])

    def _cut(self, most_rows: float, most_tokens: float) -> list[tuple[list[int], float]]:
        passes: list[tuple[list[int], float]] = []
        for row, length, shared in zip(self._order, self._lengths, self._shared, strict=True):
            rows, cost = passes[-1] if passes else ([], math.inf)
            cost += length - (1 - _REPEAT) * shared
            if rows and len(rows) + 1 <= most_rows and math.ceil(cost) <= most_tokens:
                rows.append(row)
                passes[-1] = rows, cost
            else:
                passes.append(([row], length))
        return passes
