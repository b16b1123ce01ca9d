"""The one place that says which leaves of a batch, or of a callback's result, are per row."""

import math
import sys
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.batching.pytree import Path

ListUse = tuple[Path, bool]
"""A list of numbers, with True where it was cut as a column, and False where it passed as a constant."""

_SAME = 1e-2  # One value that two devices computed in half precision may differ by this much.


@dataclass(frozen=True)
class Columns:
    """A nesting with its leaves classified. Cutting and joining it keep the classes, and do not guess again.

    | Leaf | Class |
    | --- | --- |
    | A tensor or array with a dimension; a list or tuple of texts or other objects | Per row |
    | A list of numbers | Per row if it is as long as those, or if there are none. Otherwise constant. |
    | A number, or a tensor without a dimension | Shared: one value for all rows, which may have a gradient |
    | Anything else, such as None, a text or a tuple of numbers | Constant |
    """

    tree: Any
    per_row: dict[Path, Any]
    shared: dict[Path, Any]
    lists: dict[Path, bool]
    """The lists of numbers, which only their length classifies, and whether each is per row."""

    @classmethod
    def of(cls, tree: Any) -> "Columns":
        leaves = pytree.leaves(tree)
        sure = {path: len(x) for path, x in leaves.items() if getattr(x, "ndim", 0) or pytree.holds_objects(x)}
        lists = {
            path: not sure or len(leaf) in sure.values()
            for path, leaf in leaves.items()
            if isinstance(leaf, list) and path not in sure
        }
        per_row = {path: leaf for path, leaf in leaves.items() if path in sure or lists.get(path)}
        shared = {path: x for path, x in leaves.items() if path not in sure and isinstance(x, Number | Tensor)}
        return cls(tree, per_row, shared, lists)

    @property
    def size(self) -> int:
        """The rows. Where columns differ, as flattened patches do from their images' sizes, the fewest."""
        return min(filter(None, map(len, self.per_row.values())), default=0)

    @property
    def aligned(self) -> bool:
        """Whether there are columns, all of one length, so that rows can be picked."""
        return len(set(map(len, self.per_row.values()))) == 1

    def require_aligned(self, what: str, advice: str) -> None:
        if len(sizes := {len(leaf): path for path, leaf in self.per_row.items()}) > 1:
            found = " and ".join(f"{pytree.name(path)} has {size}" for size, path in list(sizes.items())[:2])
            raise ValueError(f"{what} is not row-aligned: in the first dimension, {found}. {advice}")

    def require_transparent(self, what: str) -> None:
        """Refuse any other leaf that may hide rows, such as an iterator or a cache of keys and values."""
        for path, leaf in pytree.leaves(self.tree).items():
            if path not in self.per_row and not isinstance(leaf, Number | str | tuple | Tensor | None):
                kind = type(leaf).__name__
                raise TypeError(f"{what} has a {kind} in {pytree.name(path)}, in which no rows can be found.")

    def with_leaves(self, values: Mapping[Path, Any]) -> "Columns":
        per_row = {path: values.get(path, leaf) for path, leaf in self.per_row.items()}
        shared = {path: values.get(path, leaf) for path, leaf in self.shared.items()}
        return replace(self, tree=pytree.fill(self.tree, values), per_row=per_row, shared=shared)

    def to(self, device: torch.device) -> "Columns":
        """A copy on `device` that a callback may edit without harm."""
        return self.with_leaves({path: pytree.fresh(x, device) for path, x in (self.per_row | self.shared).items()})

    def take(self, rows: Sequence[int]) -> "Columns":
        index = torch.tensor(rows, dtype=torch.long)

        def pick(column: Any) -> Any:
            if isinstance(column, Tensor):
                return column.index_select(0, pytree.moved(index, column.device))
            return column[list(rows)] if hasattr(column, "ndim") else type(column)(column[row] for row in rows)

        return self.with_leaves({path: pick(column) for path, column in self.per_row.items()})


def is_numeric(column: Any) -> bool:
    """Whether a column can become a tensor. A NumPy array of texts cannot."""
    return hasattr(column, "ndim") and getattr(column.dtype, "kind", "f") in "biufc"


def concat(parts: Sequence[Columns]) -> Columns:
    """The rows of all parts, with other dimensions padded by zeros on the right, and the first one's other leaves."""
    require_same_paths([part.per_row for part in parts])
    joined = {path: concat_column([part.per_row[path] for part in parts], path) for path in parts[0].per_row}
    return parts[0].with_leaves(joined)


def concat_column(pieces: Sequence[Any], path: Path) -> Any:
    if not is_numeric(pieces[0]):
        arrays = hasattr(pieces[0], "ndim")
        return sys.modules["numpy"].concatenate(pieces) if arrays else [item for piece in pieces for item in piece]
    tensors = list(map(torch.as_tensor, pieces))
    shape = pytree.widest([tensor.shape for tensor in tensors], path)[1:]
    for index, tensor in enumerate(tensors):
        if list(tensor.shape[1:]) != shape:
            tensors[index] = tensor.new_zeros(len(tensor), *shape)
            tensors[index][pytree.corner(tensor.shape)] = tensor
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def require_unambiguous(uses: Set[ListUse], earlier: Set[ListUse]) -> None:
    """A list that is a constant in one batch had one entry for each row of another only by chance."""
    for path, cut in uses:
        if (path, not cut) in uses | earlier:
            raise ValueError(
                f"{pytree.name(path)} is a list that has one number for each row in some batches and not in others. "
                "If it is a constant, make it a tuple, which is never cut. Otherwise pass wholebatch.Rows."
            )


def require_same_paths(parts: Sequence[Mapping[Path, Any]]) -> None:
    for part in parts:
        if odd := part.keys() ^ parts[0].keys():
            raise ValueError(f"{pytree.name(odd.pop())} has rows in some parts of the batch and not in others.")


def require_same_shared(parts: Sequence[Columns], what: str) -> None:
    """Joined parts have one value for each shared leaf, so it must not be a sum or a mean over a part's rows."""
    for path in parts[0].shared if len(parts) > 1 else ():
        found = pytree.fetched({at: part.shared[path] for at, part in enumerate(parts) if path in part.shared})
        first, *others = (x.item() if isinstance(x, Tensor) else x for x in found.values())
        tolerance = _SAME if getattr(found[0], "itemsize", 4) < 4 else 1e-6 * isinstance(first, float)
        for other in others:
            if first == first and not math.isclose(first, other, rel_tol=tolerance):
                raise ValueError(
                    f"{what} has one number for all its rows in {pytree.name(path)}, but it is {first:g} for some "
                    f"rows and {other:g} for others. Give it an entry for each row, or leave it out."
                )
