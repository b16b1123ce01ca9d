"""A pack's rows in padded groups of similar length, for attention that has no variable-length kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from wholebatch.batching import pytree

# A row attends in a group whose longest row is at most this much longer. That bounds the wasted attention, and the
# number of groups grows only with the logarithm of the longest row.
_SLACK = 1.25


class Group(NamedTuple):
    """Rows that attend in one call, padded on the right."""

    rows: int
    width: int
    mask: Tensor | None
    """None if no row is padded."""


class Groups(NamedTuple):
    members: tuple[Group, ...]
    slots: Tensor
    """The stored token for each position of each group."""
    homes: Tensor
    """For each stored token, one place in `slots` that names it."""


class Grouping:
    """Stays on the host when its pack moves, and makes the groups only if a layer asks for them."""

    def __init__(self, index: Tensor, valid: Tensor, stored: Tensor) -> None:
        """For each position of each row: its stored token, whether it has one, and whether the row stores it."""
        self._index, self._valid, self._stored = index, valid, stored

    def on(self, device: torch.device) -> Groups:
        groups, slots, homes, filled = [], [], self._index.new_empty(int(self._stored.sum())), 0
        sizes = self._valid.sum(1).tolist()
        for members in _similar(sizes):
            longest = sizes[members[0]]
            attended, own, slot = (part[members, :longest] for part in (self._valid, self._stored, self._index))
            padding = None if attended.all() else attended
            groups.append(Group(len(members), longest, padding))
            # Padding repeats its row's first token, so that not even a NaN passes between rows.
            slots.append(slot.where(attended, slot[:, :1]).flatten())
            homes[slot[own]] = filled + own.flatten().nonzero()[:, 0]
            filled += slot.numel()
        return pytree.fresh(Groups(tuple(groups), torch.cat(slots), homes), device)


def _similar(lengths: list[int]) -> list[list[int]]:
    """The rows in groups of similar length, each with its longest first."""
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if groups and lengths[row] * _SLACK >= lengths[groups[-1][0]]:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups
