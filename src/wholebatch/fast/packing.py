"""Padded rows laid end to end as one row. All of this is index arithmetic, meant to run on the host."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A row attends in a group whose longest row is at most this much longer. That bounds the wasted attention, and the
# number of groups grows only with the logarithm of the longest row.
_SLACK = 1.25
_LONG_PREFIX = 64  # Rows that leave this many tokens to another row attend in groups of their own.


class Group(NamedTuple):
    """Rows of similar length that attend in one call, padded on the right."""

    rows: int
    width: int
    mask: Tensor | None
    """None if no row is padded."""
    lengths: tuple[int, ...]
    """Falling."""
    start: int
    """Other groups compute the tokens before this one, so here they are needed only as keys."""


class Pack(NamedTuple):
    """One row that stands for a padded batch. `model(**pack.inputs)` is right only under `attention.swaps`."""

    inputs: dict[str, Tensor]
    """Each of shape (1, stored tokens)."""
    where: Tensor
    """The stored token for each position of the padded batch; some other token for padding."""
    tokens: Tensor
    """The stored token for each attended position, row by row."""
    firsts: Tensor
    """For each stored token, one place in `tokens` that names it."""
    bounds: Tensor
    """Where each row starts in `tokens`, and where the last one ends."""
    groups: tuple[Group, ...]
    slots: Tensor
    """The stored token for each position of each group."""
    homes: Tensor
    """For each stored token, one place in `slots` that names it."""

    @property
    def longest(self) -> int:
        return max(group.width for group in self.groups)

    def unpack(self, output: Tensor) -> Tensor:
        """(1, stored tokens, ...) as (rows, width, ...). Padding holds arbitrary finite values."""
        return output[0, self.where.to(output.device)]


def packable(mask: Tensor) -> bool:
    """Whether there is an attended token, and no row has padding between two of them."""
    spans = (F.pad(mask.long(), (1, 0)).diff() == 1).sum(1)
    return int(spans.max()) == 1


def pack(inputs: Mapping[str, Tensor], *, first_position: int | None = None, share: bool = False) -> Pack:
    """Pack `inputs`, which all have the shape of their `packable` `attention_mask`.

    Without `position_ids`, a token's position is its column, or, for a model that counts attended tokens instead,
    that count from `first_position`. With `share`, rows that begin alike store their common tokens once.
    """
    mask = inputs["attention_mask"].bool()
    width, device = mask.shape[1], mask.device
    lengths, starts = mask.sum(1), mask.long().argmax(1, keepdim=True)
    offsets = torch.arange(int(lengths.max()), device=device)
    valid = offsets < lengths[:, None]
    columns = (starts + offsets).clamp(max=width - 1)

    aligned = {key: value.gather(1, columns) for key, value in inputs.items() if key != "attention_mask"}
    if "position_ids" not in aligned:
        aligned["position_ids"] = columns if first_position is None else (first_position + offsets).expand_as(columns)

    rows = torch.arange(len(mask), device=device)[:, None]
    owners = _owners(aligned, valid) if share else rows.expand_as(valid)
    stored = valid & (owners == rows)
    index = (stored.flatten().cumsum(0) - 1).clamp(min=0).view_as(stored).gather(0, owners)

    groups, slots, homes, filled = [], [], index.new_empty(int(stored.sum())), 0
    sizes, borrowed = lengths.tolist(), (valid & ~stored).sum(1).tolist()
    for members in _similar(sizes, borrowed):
        longest, start = sizes[members[0]], min(borrowed[row] for row in members)
        attended, own, slot = (part[members, :longest] for part in (valid, stored, index))
        padding = None if attended.all() else attended
        groups.append(Group(len(members), longest, padding, tuple(sizes[row] for row in members), start))
        # Padding repeats its row's first token, so that not even a NaN passes between rows.
        slots.append(slot.where(attended, slot[:, :1]).flatten())
        homes[slot[own]] = filled + own.flatten().nonzero()[:, 0]
        filled += slot.numel()

    packed = {key: value[stored][None] for key, value in aligned.items()}
    # Given no mask, transformers would search the positions for row boundaries, and wait for the device to do so.
    packed["attention_mask"] = torch.ones_like(packed["position_ids"])
    return Pack(
        inputs=packed,
        where=index.gather(1, (torch.arange(width, device=device) - starts).clamp(0, len(offsets) - 1)),
        tokens=index[valid],
        firsts=stored[valid].nonzero()[:, 0],
        bounds=F.pad(lengths[lengths > 0].cumsum(0), (1, 0)).int(),
        groups=tuple(groups),
        slots=torch.cat(slots),
        homes=homes,
    )


def _owners(aligned: Mapping[str, Tensor], valid: Tensor) -> Tensor:
    """For each token, the row that stores it on behalf of all rows that are equal up to and including it."""
    ids = aligned["input_ids"].where(valid, -1).tolist()
    order = torch.tensor(sorted(range(len(ids)), key=ids.__getitem__), device=valid.device)
    # In sorted order, rows with a common prefix are neighbours.
    equal = valid[order[1:]] & valid[order[:-1]]
    for value in aligned.values():
        equal &= value[order[1:]] == value[order[:-1]]
    repeats = F.pad(equal.long().cumprod(1), (0, 0, 1, 0)).bool()
    ranks = torch.arange(len(order), device=valid.device)[:, None]
    return order[ranks.where(~repeats, 0).cummax(0).values][order.argsort()]


def _similar(lengths: list[int], borrowed: list[int]) -> list[list[int]]:
    """The non-empty rows in groups of similar length, each with its longest first."""
    groups: list[list[int]] = []
    late = [count >= _LONG_PREFIX for count in borrowed]
    for row in sorted(range(len(lengths)), key=lambda row: (late[row], -lengths[row])):
        if groups and late[row] == late[groups[-1][0]] and lengths[row] * _SLACK >= lengths[groups[-1][0]]:
            groups[-1].append(row)
        elif lengths[row]:
            groups.append([row])
    return groups
