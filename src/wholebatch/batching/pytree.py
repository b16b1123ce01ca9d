"""Nestings of mappings, lists, tuples and dataclasses, whose leaves are tensors, columns and constants."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

Path = tuple[Any, ...]


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_column(value: Any) -> bool:
    """Whether a leaf is a list of texts or other objects, which can only be one per row."""
    plain = Number | list | tuple | None
    return isinstance(value, list | tuple) and any(not isinstance(item, plain) for item in value)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        hasattr(item, "ndim") or isinstance(item, Mapping) or _is_column(item) or _is_container(item) for item in value
    )


def rebuild(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """New containers of the same types, with `change(path, leaf)` in place of each leaf."""
    if isinstance(tree, Tensor):
        return change(path, tree)
    if isinstance(tree, Mapping):
        mapping = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            mapping[key] = rebuild(value, change, (*path, key))
        return mapping
    if _is_container(tree):
        items = [rebuild(value, change, (*path, index)) for index, value in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if _is_dataclass(tree):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, rebuild(getattr(tree, field.name), change, (*path, field.name)))
        return record
    return change(path, tree)


def leaves(tree: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    rebuild(tree, found.setdefault)
    return found


def fill(tree: Any, values: Mapping[Path, Any]) -> Any:
    """`tree` with the leaves at some paths replaced."""
    return rebuild(tree, values.get)


def name(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def by_row(tree: Any) -> dict[Path, Any]:
    """The leaves that have one entry per row. A list of numbers is one if it is as long as the others."""
    found = leaves(tree)
    sure = {len(leaf) for leaf in found.values() if _is_array(leaf) or _is_column(leaf)}
    return {
        path: leaf
        for path, leaf in found.items()
        if _is_array(leaf) or _is_column(leaf) or (isinstance(leaf, list) and (len(leaf) in sure or not sure))
    }


def count_rows(columns: Mapping[Path, Any], what: str, advice: str) -> int:
    """The length that all `columns` share."""
    sizes = {len(leaf): path for path, leaf in columns.items()}
    if len(sizes) > 1:
        found = " and ".join(f"{name(path)} has {size}" for size, path in list(sizes.items())[:2])
        raise ValueError(f"{what} is not row-aligned: in the first dimension, {found}. {advice}")
    return next(iter(sizes), 0)


def fresh(tree: Any, device: torch.device) -> Any:
    """A copy on `device` that a model may edit without harm."""

    def move(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return moved(leaf, device, copy=True)
        return copy.copy(leaf) if isinstance(leaf, list) or _is_array(leaf) else leaf

    return rebuild(tree, move)


def moved(tensor: Tensor, device: torch.device, *, copy: bool = False) -> Tensor:
    """Equals `tensor.to(device)`, but the host does not wait for a GPU."""
    return (_pinned(tensor) if device.type == "cuda" else tensor).to(
        device, copy=copy, non_blocking=device.type != "cpu"
    )


def pinned(tree: Any) -> Any:
    return rebuild(tree, lambda _, leaf: _pinned(leaf))


def _pinned(leaf: Any) -> Any:
    """A copy to a GPU from other memory may wait for the work that is queued there."""
    plain = type(leaf) is Tensor and leaf.is_cpu and leaf.layout == torch.strided and not leaf.requires_grad
    return leaf.contiguous().pin_memory() if plain and leaf.numel() else leaf


def fetched(tree: Any, wanted: Callable[[Tensor], bool] = lambda _: True) -> Any:
    """`tree` with the `wanted` tensors of its GPUs on the host, after one wait for each GPU."""
    found = {path: x for path, x in leaves(tree).items() if isinstance(x, Tensor) and x.is_cuda and wanted(x)}
    copies = {path: tensor.detach().to("cpu", non_blocking=True) for path, tensor in found.items()}
    for device in {tensor.device for tensor in found.values()}:
        torch.cuda.current_stream(device).synchronize()
    return fill(tree, copies) if copies else tree


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    """The index of a tensor of this shape within one that was padded on the right."""
    return tuple(slice(0, size) for size in shape)


def widest(shapes: Sequence[Sequence[int]], path: Path) -> list[int]:
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError(f"{name(path)} has a different number of dimensions in different parts of the batch.")
    return [max(sizes) for sizes in zip(*shapes, strict=True)]


def same_paths(parts: Sequence[Mapping[Path, Any]]) -> None:
    for part in parts:
        if odd := part.keys() ^ parts[0].keys():
            raise ValueError(f"{name(odd.pop())} has rows in some parts of the batch and is missing from others.")


def concat(trees: Sequence[Any]) -> Any:
    """The rows of all trees, with other dimensions padded by zeros on the right."""
    parts = [by_row(tree) for tree in trees]
    same_paths(parts)
    joined: dict[Path, Any] = {}
    for path, first in parts[0].items():
        if not _is_array(first):
            joined[path] = [item for part in parts for item in part[path]]
            continue
        tensors = [torch.as_tensor(part[path]) for part in parts]
        shape = widest([tensor.shape for tensor in tensors], path)[1:]
        for index, tensor in enumerate(tensors):
            if list(tensor.shape[1:]) != shape:
                tensors[index] = tensor.new_zeros(len(tensor), *shape)
                tensors[index][corner(tensor.shape)] = tensor
        joined[path] = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
    return fill(trees[0], joined)


def select(tree: Any, columns: Mapping[Path, Any], rows: Sequence[int]) -> Any:
    """Some rows of `tree`, whose `by_row` is `columns`."""
    index = torch.tensor(rows, dtype=torch.long)

    def pick(column: Any) -> Any:
        if isinstance(column, Tensor):
            return column.index_select(0, moved(index, column.device))
        return column[list(rows)] if _is_array(column) else type(column)(column[row] for row in rows)

    return fill(tree, {path: pick(column) for path, column in columns.items()})
