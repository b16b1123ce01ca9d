"""A digest of what a data set holds, found without loading any example."""

import hashlib
import sys
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from wholebatch.batching import pytree

_SAMPLED = 16


def digest(dataset: Any) -> str:
    """Equal for copies of one data set. It differs for those that were split or shuffled with different seeds."""
    size = len(dataset)
    places = sorted({at * size // _SAMPLED for at in range(_SAMPLED)}) if size else []
    return hashlib.sha256(repr([size, _stored(dataset, places)]).encode(errors="replace")).hexdigest()


def _stored(dataset: Any, places: list[int]) -> Any:
    """Nothing of a data set that computes its examples, since those may be augmented at random."""
    if isinstance(dataset, Subset):
        indices = [int(dataset.indices[place]) for place in places]
        return indices, _stored(dataset.dataset, indices)
    table: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    if isinstance(dataset, table):
        return [_summary(row) for row in dataset.with_format("arrow")[places].to_pylist()]
    held = type(dataset).__getitem__ in (list.__getitem__, tuple.__getitem__, TensorDataset.__getitem__)
    held |= isinstance(dataset, torch.Tensor) or hasattr(dataset, "strides")
    return [_summary(dataset[place]) for place in places] if held else None


def _summary(example: Any) -> Any:
    """Copies may differ in the last digits of a number, and in the folder of a file."""
    if isinstance(example, str):
        return example.rpartition("/")[2] if example.startswith("/") else example
    if isinstance(example, float):
        return f"{example:.3g}"
    if isinstance(example, int | bytes):
        return hashlib.sha256(example).digest() if isinstance(example, bytes) else example
    if isinstance(example, list | tuple):
        return [_summary(item) for item in example]
    if isinstance(example, torch.Tensor):
        return list(example.shape), _summary(example.detach().abs().sum().item())
    if getattr(getattr(example, "dtype", None), "kind", "O") in "biuf":
        return example.shape, _summary(abs(example).sum().item())
    leaves = pytree.leaves(example)
    return None if () in leaves else sorted((str(path), _summary(leaf)) for path, leaf in leaves.items())
