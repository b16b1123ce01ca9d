"""Finding the rows of a batch whose loss or gradient is not finite."""

from collections.abc import Callable, Sequence


def bisect_nonfinite_rows(rows: Sequence[int], fails: Callable[[Sequence[int]], bool], most: int = 3) -> list[int]:
    """Some rows that `fails` alone, or else a run of them that fails only together. All of `rows` is known to fail."""
    if len(rows) == 1:
        return list(rows)
    found: list[int] = []
    for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
        if len(found) < most and fails(half):
            found += bisect_nonfinite_rows(half, fails, most - len(found))
    return found or list(rows)
