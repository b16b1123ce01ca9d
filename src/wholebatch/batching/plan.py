"""Planning, as pure functions of row lengths: rows into passes, and rows among processes."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Limits:
    """Upper limits for one pass."""

    rows: float = math.inf
    tokens: float = math.inf
    padding: float = math.inf
    """Padding tokens, beyond which starting another pass is the cheaper choice."""
    row: float = 0
    """In a tree, a branch of up to this many tokens runs whole, even if that is more than `tokens`."""


def cost(lengths: Sequence[int], packed: bool) -> int:
    """The tokens that a pass over rows of these lengths runs."""
    return sum(lengths) if packed else len(lengths) * max(lengths, default=0)


def group_costs(lengths: Sequence[int], group_size: int, packed: bool) -> Sequence[int]:
    """The cost of each `group_size` consecutive rows."""
    starts = range(0, len(lengths), group_size)
    return lengths if group_size == 1 else [cost(lengths[start : start + group_size], packed) for start in starts]


def rows_of(groups: Sequence[int], group_size: int) -> list[int]:
    """The rows of some groups, in rising order."""
    ordered = sorted(groups)
    return ordered if group_size == 1 else [at * group_size + row for at in ordered for row in range(group_size)]


def plan(lengths: Sequence[int], limits: Limits, packed: bool = False, group_size: int = 1) -> list[list[int]]:
    """Cut rows into passes, those with the longest rows first. A row or a group that is over the limit runs alone."""
    lengths = group_costs(lengths, group_size, packed)
    if limits.rows < math.inf:
        limits = replace(limits, rows=max(1, limits.rows // group_size))
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    passes = _pack(order, lengths, limits) if packed else _pad(order, lengths, limits)
    return [rows_of(groups, group_size) for groups in passes]


def _pad(order: list[int], lengths: Sequence[int], limits: Limits) -> list[list[int]]:
    passes: list[list[int]] = []
    width = padding = 0
    for row in order:
        padding += width - lengths[row]
        size = len(passes[-1]) + 1 if passes else 0
        if not passes or size > limits.rows or size * width > limits.tokens or padding > limits.padding:
            passes.append([])
            width, padding = lengths[row], 0
        passes[-1].append(row)
    return passes


def _pack(order: list[int], lengths: Sequence[int], limits: Limits) -> list[list[int]]:
    """Each row goes to the emptiest pass, so passes come out about equally full."""
    fewest = max(sum(lengths) / limits.tokens, len(order) / limits.rows)
    passes: list[list[int]] = [[] for _ in range(min(len(order), math.ceil(fewest)))]
    loads = [(0, index) for index in range(len(passes))]
    for row in order:
        if loads and (loads[0][0] == 0 or loads[0][0] + lengths[row] <= limits.tokens):
            load, index = heapq.heappop(loads)
        else:
            load, index = 0, len(passes)
            passes.append([])
        passes[index].append(row)
        if len(passes[index]) < limits.rows:
            heapq.heappush(loads, (load + lengths[row], index))
    return [rows for rows in passes if rows]


def divide(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Divide rows among processes so that their costs are nearly equal: dearest first, each to the least loaded."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, 0, rank) for rank in range(ranks)]
    for row in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, size, rank = loads[0]
        heapq.heapreplace(loads, (load + costs[row], size + 1, rank))
        shares[rank].append(row)
    return [sorted(share) for share in shares]


def runs(size: int, parts: int, group_size: int = 1) -> list[range]:
    """`range(size)` as consecutive runs of nearly equally many groups, the longer ones first."""
    each, extra = divmod(size // group_size, parts)
    bounds = [group_size * (index * each + min(index, extra)) for index in range(parts + 1)]
    return [range(bounds[index], bounds[index + 1]) for index in range(parts)]
