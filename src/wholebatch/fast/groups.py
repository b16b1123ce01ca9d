"""A pack's branches with their ancestors, as padded rows in groups of similar length."""

from typing import NamedTuple

import torch
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.fast.packing import Layout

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
    """The pack's token for each query of each group."""
    keys: Tensor
    """The same for each key, in the numbers of its `Layout`."""
    homes: Tensor
    """For each token of the pack, one place in `queries` that names it."""


def grouped(layout: Layout, device: torch.device, skip_prefixes: bool) -> Groups:
    """With `skip_prefixes`, a group may have fewer queries than keys."""
    starts, stops = torch.tensor(layout.branches, device="cpu").T[..., None]
    offsets, sizes = stops.cumsum(0) - stops, stops[:, 0].tolist()
    borrowed = (starts[:, 0] * skip_prefixes).tolist()
    groups, queries, keys = [], [], []
    homes, filled = starts.new_empty(int((stops - starts).sum())), 0
    for members in similar(sizes, [count >= _LONG_PREFIX * size for count, size in zip(borrowed, sizes, strict=True)]):
        lengths, start = tuple(sizes[row] for row in members), min(borrowed[row] for row in members)
        columns = torch.arange(lengths[0], device="cpu")
        attended = columns < stops[members]
        groups.append(Group(lengths, start, None if attended.all() else attended))
        # Padding repeats its row's first token, so that not even a NaN passes between rows.
        slot, own = layout.keys[offsets[members] + columns * attended], attended & (columns >= starts[members])
        keys.append(slot.flatten())
        queries.append((slot[:, start:].flatten() - layout.past).clamp(min=0))
        homes[slot[own] - layout.past] = filled + own[:, start:].flatten().nonzero()[:, 0]
        filled += len(queries[-1])
    return pytree.fresh(Groups(tuple(groups), torch.cat(queries), torch.cat(keys), homes), device)


def similar(lengths: list[int], late: list[bool] | None = None) -> list[list[int]]:
    """The rows in groups of similar length, each with its longest first. Those that are `late` stay apart."""
    groups: list[list[int]] = []
    late = late or [False] * len(lengths)
    for row in sorted(range(len(lengths)), key=lambda row: (late[row], -lengths[row])):
        if groups and late[row] == late[groups[-1][0]] and lengths[row] * _SLACK >= lengths[groups[-1][0]]:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups
