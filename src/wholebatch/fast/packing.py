"""Rows laid end to end as one row. All of this is index arithmetic, meant to run on the host."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch.batching.tree import Branch, Cut, as_tensor, paths
from wholebatch.fast.carry import Carry
from wholebatch.fast.flash import Bounds


class Layout:
    """How a pack's tokens descend from each other. It stays on the host when the pack moves.

    Keys are numbered from the `past`, which are the ancestors that earlier passes hold. The pack's own tokens follow.
    """

    def __init__(self, cut: Cut) -> None:
        self.branches, self.forks = cut.branches, sorted(cut.forks)
        self.reads = [count for _, count in cut.reads]
        self.past = self.branches[0].start
        self.shares = any(start for start, _ in self.branches)
        """Whether any branch has more keys than queries."""
        self.keys = as_tensor(paths(self.branches, self.past))
        """Those of each branch, end to end."""

    def carried(self) -> Tensor | None:
        """The pack's own tokens that later passes descend from."""
        first, path = min(start for start, _ in self.branches), self.keys[-self.branches[-1].stop :]
        return path[first : self.forks[-1]] - self.past if self.forks else None


class Pack(NamedTuple):
    """One row that stands for several. `model(**pack.inputs)` is right only under `Packing.apply`."""

    inputs: dict[str, Tensor]
    """Each of shape (1, tokens)."""
    layout: Layout
    bounds: Bounds
    """Of the branches."""
    keys: Tensor | None
    """The layout's, unless they simply count upwards."""
    carried: Tensor | None
    where: Tensor | None = None
    """The token for each position of the padded batch that it was made of; one of the same row for padding."""
    carry: Carry | None = None
    """While the pass runs, if it reads earlier ones or later ones read it."""

    @classmethod
    def of(cls, inputs: Mapping[str, Tensor], cut: Cut) -> "Pack":
        """`inputs` have one value for each token of the branches."""
        packed, layout = {key: value[None] for key, value in inputs.items()}, Layout(cut)
        # Given no mask, transformers would search the positions for row boundaries, and wait for the device to do so.
        packed["attention_mask"] = torch.ones_like(packed["position_ids"])
        sizes = [stop - start for start, stop in cut.branches], [stop for _, stop in cut.branches]
        queries, keys = (torch.tensor([0, *accumulate(side)], dtype=torch.int32, device="cpu") for side in sizes)
        repeats = layout.shares and len(cut.branches) > 1
        return cls(
            packed, layout, Bounds(queries, keys, max(sizes[1])), layout.keys if repeats else None, layout.carried()
        )

    @property
    def size(self) -> int:
        return self.inputs["input_ids"].shape[1]

    def unpack(self, output: Tensor) -> Tensor:
        """(1, tokens, ...) as (rows, width, ...). Padding holds arbitrary finite values."""
        assert self.where is not None
        where = self.where.to(output.device)
        return output[0].index_select(0, where.flatten()).unflatten(0, where.shape)


def packable(mask: Tensor) -> bool:
    """Whether no row has padding between two attended tokens."""
    return bool(((F.pad(mask.long(), (1, 0)).diff() == 1).sum(1) <= 1).all())


def attended(inputs: Mapping[str, Tensor], first_position: int | None = None) -> dict[str, Tensor]:
    """The attended tokens of `inputs`, which all have the shape of their `attention_mask`, with their positions.

    Without `position_ids`, a token's position is its column, or, for a model that counts attended tokens instead,
    that count from `first_position`.
    """
    mask = inputs["attention_mask"].bool()
    columns = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
    positions = columns if first_position is None else mask.cumsum(1) + (first_position - 1)
    return {key: x[mask] for key, x in ({"position_ids": positions} | dict(inputs)).items() if key != "attention_mask"}


def pack(inputs: Mapping[str, Tensor], first_position: int | None = None) -> Pack:
    """The rows of a `packable` batch that has an attended token, each whole."""
    mask = inputs["attention_mask"].bool()
    lengths = mask.sum(1, keepdim=True)
    where = (lengths.cumsum(0) - lengths + (mask.cumsum(1) - 1).clamp(min=0)).clamp(max=int(lengths.sum()) - 1)
    cut = Cut([Branch(0, length) for length in lengths[:, 0].tolist() if length])
    return Pack.of(attended(inputs, first_position), cut)._replace(where=where)
