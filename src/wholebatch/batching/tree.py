"""The tree of rows' common prefixes, cut into passes and divided among processes. Each token in it is a node."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch.batching.plan import Limits, divide

_WORD = 8  # Bytes of a token.
_WORTHWHILE = 1 / 32  # Of all tokens. Below this, passes of whole rows of similar length gain as much.
_COPY = 1 / 64  # What an ancestor costs each further branch of a pass: attention may copy its key and value for each.
_AGAIN = 1 / 24  # Of a pass. A shorter prefix is run again, so that no earlier pass must wait for this one.
_RELATED = 1 / 8  # Of a row. With less in common it may go to another process than its neighbour.
_UNEVEN = 1.1  # A process or a pass may have this much more than the others before subtrees are moved or split.


class Branch(NamedTuple):
    """The tokens of a row from depth `start` to `stop`. Those before them are on the path of the branch before."""

    start: int
    stop: int


@dataclass
class Cut:
    """One pass: consecutive nodes in depth-first order."""

    branches: list[Branch]
    reads: list[tuple[int, int]] = field(default_factory=list)
    """The earlier passes that hold its first node's ancestors, each with how many."""
    again: int = 0
    """Ancestors that it runs again instead, at the start of its first branch."""
    forks: set[int] = field(default_factory=set)
    """The depths on the path of its last branch from which later passes go on."""

    @property
    def tokens(self) -> int:
        return sum(stop - start for start, stop in self.branches)


class PrefixTree:
    """Of rows that are given as the bytes of their tokens in int64. Without `share`, no row has a prefix in common."""

    def __init__(self, rows: Sequence[bytes], share: bool = True) -> None:
        self.order = sorted(range(len(rows)), key=rows.__getitem__)  # Rows with a common prefix are then neighbours.
        rows = [rows[at] for at in self.order]
        common = [_common(*pair) if share else 0 for pair in pairwise([b"", *rows])]
        self.branches = [Branch(start, len(row) // _WORD) for start, row in zip(common, rows, strict=True)]
        """One for each row in that `order`, with the nodes that it adds."""
        self.given = sum(stop for _, stop in self.branches)
        self.size = self.given - sum(common)
        self.depth = max((stop for _, stop in self.branches), default=0)

    @property
    def worthwhile(self) -> bool:
        return self.size < (1 - _WORTHWHILE) * self.given

    def nodes(self) -> Tensor:
        """The node of each token of each row, with the rows in their given order and end to end."""
        found = [b""] * len(self.order)
        for row, path in zip(self.order, paths(self.branches), strict=True):
            found[row] = path
        return as_tensor(found)

    def cut(self, limits: Limits) -> list[Cut]:
        """Passes in the order in which they run. Those that wait for a later one's backward are all its ancestors.

        A subtree that fits in a pass is never cut, and a branch only if it is longer than `limits.row`.
        """
        cuts = self._cut(limits)
        largest, even = max(x.tokens for x in cuts), int(_UNEVEN * sum(x.tokens for x in cuts) / len(cuts))
        if even >= largest or any(x.reads for x in cuts):
            return cuts
        smaller = self._cut(replace(limits, tokens=even, row=largest))  # As many smaller ones take less memory.
        return smaller if len(smaller) == len(cuts) and not any(x.reads for x in smaller) else cuts

    def _cut(self, limits: Limits) -> list[Cut]:
        branches = _joined(self.branches)
        ends, costs = _subtree_ends(branches), [0, *accumulate(b.stop - (1 - _COPY) * b.start for b in branches)]
        usual = min(limits.tokens, self.size * min(1, limits.rows / max(1, len(branches))))
        cuts: list[Cut] = []
        path: list[tuple[int, int]] = []  # The passes that hold the present node's ancestors, each from which depth.
        at = depth = 0
        while at < len(branches):
            again = depth if depth <= _AGAIN * usual else 0
            path = [(index, first) for index, first in path if first < depth - again]
            bounds = pairwise([*(first for _, first in path), depth])
            cut = Cut([], [(index, b - a) for (index, _), (a, b) in zip(path, bounds, strict=False)], again)
            room, lowest = float(limits.tokens - again), depth
            while at < len(branches) and len(cut.branches) < limits.rows:
                stop, lowest = branches[at].stop, min(lowest, depth)
                if cut.branches:
                    whole, rows = costs[ends[at]] - costs[at], ends[at] - at
                    stays_open = whole > room or rows > limits.rows - len(cut.branches)
                    fits_next = whole <= limits.tokens and rows <= limits.rows
                    # A pass that has left its last ancestor would make that one wait for no descendant of its own.
                    if stays_open and (fits_next or (path and lowest <= path[-1][1])):
                        break
                    room -= _COPY * depth
                    if room < 1 or room < stop - depth <= limits.row:
                        break
                if stop - depth > max(room, limits.row - again):
                    stop = depth + max(1, int(room))
                cut.branches.append(Branch(depth if cut.branches else depth - again, stop))
                room -= stop - depth
                if stop < branches[at].stop:
                    depth = stop
                    break
                at += 1
                depth = branches[at].start if at < len(branches) else 0
            for start in set(accumulate((start for start, _ in cut.branches), min)) - {0}:
                cuts[next(index for index, first in reversed(path) if first < start)].forks.add(start)
            lowest = min(start for start, _ in cut.branches)
            path = [*((index, first) for index, first in path if first < lowest), (len(cuts), lowest)]
            cuts.append(cut)
        return cuts

    def divide(self, ranks: int) -> list[list[int]]:
        """Rows for each process, with nearly equally many distinct tokens, and in whole subtrees where that allows."""
        trunk = min((start for start, _ in self.branches[1:]), default=0)  # Every process runs it.
        subtrees: list[list[int]] = []
        costs: list[int] = []
        for row, (start, stop) in zip(self.order, self.branches, strict=True):
            if subtrees and start - trunk > _RELATED * (stop - trunk):
                subtrees[-1].append(row)
                costs[-1] += stop - start
            else:
                subtrees.append([row])
                costs.append(stop - trunk)
        whole = divide(costs, ranks)
        most = trunk + max(sum(costs[at] for at in share) for share in whole)
        runs = self._runs(most / _UNEVEN, ranks) if len(subtrees) < len(self.order) else None
        if runs is None:
            return [sorted(row for at in share for row in subtrees[at]) for share in whole]
        low, high = self.size / ranks, most / _UNEVEN
        while high - low > max(1, high / 256):
            middle = (low + high) / 2
            tighter = self._runs(middle, ranks)
            runs, low, high = (runs, middle, high) if tighter is None else (tighter, low, middle)
        return [sorted(run) for run in runs] + [[] for _ in range(ranks - len(runs))]

    def _runs(self, most: float, ranks: int) -> list[list[int]] | None:
        """Consecutive rows with at most that many distinct tokens for each process, if that is possible."""
        runs: list[list[int]] = []
        load = math.inf
        for row, (start, stop) in zip(self.order, self.branches, strict=True):
            if (load := load + stop - start) > most:
                if stop > most or len(runs) == ranks:
                    return None
                runs.append([])
                load = stop
            runs[-1].append(row)
        return runs


class TreePass(NamedTuple):
    batch: Any
    """What the callback gets."""
    reads: list[int]
    """The earlier passes whose results it gets too."""
    rows: Sequence[tuple[int, int]] = ()
    """Where its result has rows: each one's collated batch, and its place in that."""


class Shared(NamedTuple):
    """A share as an objective would run it as a tree."""

    tree: PrefixTree
    carried: float
    """The bytes that an ancestor takes, with its gradient, while later passes read it."""
    working: float
    """Those that it takes besides, while a layer attends to it."""
    prepare: Callable[[list[Cut], list[int]], list[TreePass]]
    """From the cuts, and the `group_size` of each collated batch."""


def paths(branches: Sequence[Branch], past: int = 0) -> list[bytes]:
    """For each branch, the numbers of all its tokens from the root on. The first has `past` ancestors."""
    numbers = as_bytes(torch.arange(past + sum(stop - start for start, stop in branches), device="cpu"))
    found, path, at = [], numbers[: _WORD * past], _WORD * past
    for start, stop in branches:
        own = numbers[at : at + _WORD * (stop - start)]
        found.append(path := path[: _WORD * start] + own)
        at += len(own)
    return found


def as_bytes(tokens: Any) -> bytes:
    """Of whole numbers in a list, an array or a tensor on the host, as int64."""
    if isinstance(tokens, list | tuple):
        return array("q", tokens).tobytes()
    if not isinstance(tokens, Tensor):
        return tokens.astype("int64").tobytes()
    buffer = bytearray(_WORD * tokens.numel())
    if buffer:
        torch.frombuffer(buffer, dtype=torch.int64).copy_(tokens.flatten())
    return bytes(buffer)


def as_rows(tokens: Tensor, lengths: Sequence[int]) -> list[bytes]:
    """`as_bytes` for each of some rows that lie end to end."""
    flat = as_bytes(tokens)
    return [flat[_WORD * start : _WORD * stop] for start, stop in pairwise([0, *accumulate(lengths)])]


def as_tensor(rows: Sequence[bytes]) -> Tensor:
    return torch.frombuffer(bytearray().join(rows), dtype=torch.int64)


def _common(first: bytes, second: bytes) -> int:
    """How many tokens two rows begin with in common. No Python runs for each."""
    size = min(len(first), len(second))
    differing = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (8 * size - differing.bit_length()) // (8 * _WORD)


def _joined(branches: Sequence[Branch]) -> list[Branch]:
    """One for each leaf of the tree. A row that another goes on from is part of that one's branch."""
    found: list[Branch] = []
    for start, stop in branches:
        if found and start == found[-1].stop:
            found[-1] = Branch(found[-1].start, stop)
        elif start < stop:
            found.append(Branch(start, stop))
    return found


def _subtree_ends(branches: Sequence[Branch]) -> list[int]:
    """For each branch, the first later one that does not descend from its first node."""
    ends, pending = [len(branches)] * len(branches), list[int]()
    for at, (start, _) in enumerate(branches):
        while pending and branches[pending[-1]].start >= start:
            ends[pending.pop()] = at
        pending.append(at)
    return ends
