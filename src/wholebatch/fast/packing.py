"""Padded rows laid end to end as one row. All of this is index arithmetic, meant to run on the host."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch.batching.prefixes import worth_sharing
from wholebatch.fast.flash import Bounds
from wholebatch.fast.groups import Grouping


class Pack(NamedTuple):
    """One row that stands for a padded batch. `model(**pack.inputs)` is right only under `attention.swaps`."""

    inputs: dict[str, Tensor]
    """Each of shape (1, stored tokens)."""
    where: Tensor
    """The stored token for each position of the padded batch; some other token for padding."""
    keys: Tensor | None
    """The stored token for each key of each row that stores any. None if every row stores all its tokens."""
    bounds: Bounds
    """Of those rows. A row's queries are the tokens that it stores."""
    grouping: Grouping

    @property
    def size(self) -> int:
        return self.inputs["input_ids"].shape[1]

    def unpack(self, output: Tensor) -> Tensor:
        """(1, stored tokens, ...) as (rows, width, ...). Padding holds arbitrary finite values."""
        where = self.where.to(output.device)
        return output[0].index_select(0, where.flatten()).unflatten(0, where.shape)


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

    packed = {key: value[stored][None] for key, value in aligned.items()}
    # Given no mask, transformers would search the positions for row boundaries, and wait for the device to do so.
    packed["attention_mask"] = torch.ones_like(packed["position_ids"])
    storing = stored.any(1)
    index_of_storing, valid, stored = index[storing], valid[storing], stored[storing]
    query_ends, key_ends = (F.pad(part.sum(1).cumsum(0), (1, 0)).int() for part in (stored, valid))
    return Pack(
        inputs=packed,
        where=index.gather(1, (torch.arange(width, device=device) - starts).clamp(0, len(offsets) - 1)),
        keys=None if torch.equal(valid, stored) else index_of_storing[valid],
        bounds=Bounds(query_ends, key_ends, len(offsets)),
        grouping=Grouping(index_of_storing, valid, stored),
    )


def _owners(aligned: Mapping[str, Tensor], valid: Tensor) -> Tensor:
    """For each token, the row that stores it on behalf of all rows that are equal up to and including it."""
    order = aligned["input_ids"].where(valid, -1).unique(dim=0, return_inverse=True)[1].argsort(stable=True)
    # In sorted order, rows with a common prefix are neighbours.
    equal = valid[order[1:]] & valid[order[:-1]]
    for value in aligned.values():
        equal &= value[order[1:]] == value[order[:-1]]
    repeats = F.pad(equal.long().cumprod(1), (0, 0, 1, 0)).bool()
    repeats &= worth_sharing(repeats.sum(1), valid[order].sum(1))[:, None]
    ranks = torch.arange(len(order), device=valid.device)[:, None]
    return order[ranks.where(~repeats, 0).cummax(0).values][order.argsort()]
