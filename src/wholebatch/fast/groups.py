"""A pack's rows in padded groups of similar length, for attention that has no variable-length kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from wholebatch.batching import pytree

# A row attends in a group whose longest row is at most this much longer. That bounds the wasted attention, and the
# number of groups grows only with the logarithm of the longest row.
_SLACK = 1.25
_LONG_PREFIX = 0.25  # Rows that leave this share of their tokens to another row attend in groups of their own.


class Group(NamedTuple):
    """Rows that attend in one call, padded on the right."""

    lengths: tuple[int, ...]
    """Falling."""
    start: int
    """The first query. Other groups compute the tokens before it, so here those are only keys."""
    mask: Tensor | None
    """None if no row is padded."""

    @property
    def rows(self) -> int:
        return len(self.lengths)

    @property
    def width(self) -> int:
        return self.lengths[0]


class Groups(NamedTuple):
    members: tuple[Group, ...]
    queries: Tensor
    """The stored token for each query of each group."""
    keys: Tensor
    """The same for each key."""
    homes: Tensor
    """For each stored token, one place in `queries` that names it."""


class Grouping:
    """Stays on the host when its pack moves, and makes the groups only if a layer asks for them."""

    def __init__(self, index: Tensor, valid: Tensor, stored: Tensor) -> None:
        """For each position of each row: its stored token, whether it has one, and whether the row stores it."""
        self._index, self._valid, self._stored = index, valid, stored

    def on(self, device: torch.device, skip_prefixes: bool) -> Groups:
        """With `skip_prefixes`, a group may have fewer queries than keys."""
        groups, queries, keys = [], [], []
        homes, filled = self._index.new_empty(int(self._stored.sum())), 0
        sizes, borrowed = self._valid.sum(1).tolist(), ((self._valid & ~self._stored).sum(1) * skip_prefixes).tolist()
        for members in _similar(sizes, borrowed):
            lengths, start = tuple(sizes[row] for row in members), min(borrowed[row] for row in members)
            attended, own, slot = (part[members, : lengths[0]] for part in (self._valid, self._stored, self._index))
            groups.append(Group(lengths, start, None if attended.all() else attended))
            # Padding repeats its row's first token, so that not even a NaN passes between rows.
            slot = slot.where(attended, slot[:, :1])
            keys.append(slot.flatten())
            queries.append(slot[:, start:].flatten())
            homes[slot[own]] = filled + own[:, start:].flatten().nonzero()[:, 0]
            filled += len(queries[-1])
        return pytree.fresh(Groups(tuple(groups), torch.cat(queries), torch.cat(keys), homes), device)


def _similar(lengths: list[int], borrowed: list[int]) -> list[list[int]]:
    """The rows in groups of similar length, each with its longest first."""
    groups: list[list[int]] = []
    late = [count >= _LONG_PREFIX * length for count, length in zip(borrowed, lengths, strict=True)]
    for row in sorted(range(len(lengths)), key=lambda row: (late[row], -lengths[row])):
        if groups and late[row] == late[groups[-1][0]] and lengths[row] * _SLACK >= lengths[groups[-1][0]]:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups
