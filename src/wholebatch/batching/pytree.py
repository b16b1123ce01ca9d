"""Nestings of mappings, lists, tuples and dataclasses, whose leaves are tensors, columns and constants."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

Path = tuple[Any, ...]


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def holds_objects(value: Any) -> bool:
    """Whether a leaf is a list of texts or other objects, which can only be one per row."""
    plain = Number | list | tuple | None
    return isinstance(value, list | tuple) and any(not isinstance(item, plain) for item in value)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        hasattr(item, "ndim") or isinstance(item, Mapping) or holds_objects(item) or _is_container(item)
        for item in value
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


def tensors(tree: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves(tree).items() if isinstance(leaf, Tensor)}


def is_continuous(tensor: Tensor) -> bool:
    """Whether a tensor can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def fresh(tree: Any, device: torch.device) -> Any:
    """A copy on `device` that a model may edit without harm."""

    def move(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return moved(leaf, device, copy=True)
        return copy.copy(leaf) if isinstance(leaf, list) or hasattr(leaf, "ndim") else leaf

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
    found = {path: x for path, x in tensors(tree).items() if x.is_cuda and wanted(x)}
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
