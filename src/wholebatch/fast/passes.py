"""The shape of a fast path, and the pass that fast paths act on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch.fast.carry import Carry
from wholebatch.fast.packing import Pack
from wholebatch.swaps import Swap


class Pass(NamedTuple):
    """A micro-batch of tokens as the model will get it. Positions index its (rows, width) inputs, flattened."""

    inputs: dict[str, Any]
    attended: Tensor
    reads: Tensor
    """The positions whose outputs are needed, in the order of the micro-batch. Rows may share one."""
    pack: Pack | None = None
    distinct_reads: Tensor | None = None
    """Set where the last block may skip the other positions."""
    repeats: Tensor | None = None
    """In a tree, the rows that have each attended token."""

    @classmethod
    def of(cls, inputs: dict[str, Any], attended: Tensor, reads: Tensor) -> "Pass":
        """From two masks of shape (rows, width)."""
        return cls(inputs, attended.flatten().nonzero()[:, 0], reads.flatten().nonzero()[:, 0])

    @property
    def width(self) -> int:
        return self.inputs["input_ids"].shape[1]

    def moved(self, inputs: dict[str, Any], where: Tensor) -> "Pass":
        """With other `inputs`, in which `where` gives the new place of each position."""
        return Pass(inputs, where.flatten()[self.attended], where.flatten()[self.reads])

    def mask(self, positions: Tensor | None = None) -> Tensor:
        """Of the attended positions, or of others."""
        mask = torch.zeros_like(self.inputs["input_ids"], dtype=torch.bool)
        return mask.flatten().index_fill(0, self.attended if positions is None else positions, True).view_as(mask)

    def carrying(self, carry: Carry) -> "Pass":
        assert self.pack
        return self._replace(pack=self.pack._replace(carry=carry))


class FastPath:
    """A way to do less work for the same result. A function `verify(trial, on)` makes one, or raises `Unsupported`."""

    def prepare(self, micro: Pass) -> Pass:
        """Its index arithmetic, which runs on the host."""
        return micro

    def apply(self, micro: Pass, earlier: list[Swap]) -> list[Swap]:
        """Its changes to the model for one pass, on top of the `earlier` paths' changes."""
        return []


On = Mapping[str, FastPath]
"""The fast paths that are on, in the order in which they act."""


def prepare(on: On, micro: Pass) -> Pass:
    for path in on.values():
        micro = path.prepare(micro)
    return micro


def apply(on: On, micro: Pass) -> list[Swap]:
    """Run the model on `micro.inputs` inside `rewritten(model, these)`."""
    swaps: list[Swap] = []
    for path in on.values():
        swaps += path.apply(micro, swaps)
    return swaps


def select(states: Tensor, width: int, reads: Tensor) -> Tensor:
    """`states[:, -width:].flatten(0, 1)[reads]`. Counting from the right skips the tokens of a tuned prompt."""
    reads = reads.to(states.device)
    added = states.shape[1] - width
    return states.flatten(0, 1).index_select(0, reads + added * (reads // width + 1) if added else reads)
