"""The lengths and tokens of a data set's examples, found without loading any."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import Subset

from wholebatch.batching.shares import example_lengths
from wholebatch.batching.tree import as_bytes

Lookup = Callable[[Sequence[int]], list[int] | None]
"""The lengths of the examples at some indices, or None if they have none."""


def given_lengths(lengths: Any, size: int) -> Lookup:
    """From one whole number per example: a list, an array, a tensor, or a column of a table."""
    advice = "length must be a function of an example, or a sequence with one whole number for each example"
    try:
        plain = lengths.to_numpy() if hasattr(lengths, "to_numpy") else lengths[:]
        values = torch.asarray(plain, device="cpu", copy=True)
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        raise TypeError(f"{advice}, and this {type(lengths).__name__} is neither: {error}") from None
    if values.shape != (size,):
        raise ValueError(f"{advice}, but it has the shape {list(values.shape)} for {size:,} examples.")
    if (wrong := (values != values.long()) | (values.long() < 0)).any():
        raise ValueError(f"{advice}, but it has {values[wrong][0].item()}.")
    values = values.long()
    return lambda indices: values[list(indices)].tolist()


def stored_lengths(dataset: Any) -> Lookup:
    """Those of `input_ids` in a list, a Hugging Face `Dataset` or a `Subset` of either. Others would have to load."""
    if isinstance(dataset, Subset):
        whole = stored_lengths(dataset.dataset)
        return lambda indices: whole([int(dataset.indices[index]) for index in indices])
    if type(dataset).__getitem__ in (list.__getitem__, tuple.__getitem__):
        return lambda indices: example_lengths([dataset[index] for index in indices], None)
    if isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ())):
        return _arrow_lengths(dataset)
    return lambda indices: None


def _arrow_lengths(dataset: Any) -> Lookup:
    """It reads the column's offsets, and none of its tokens."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = dataset.data.schema.field("input_ids").type if "input_ids" in dataset.column_names else None
    if not isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return lambda indices: None
    lengths = pc.list_value_length(dataset.data.column("input_ids")).fill_null(0).to_numpy()
    if dataset._indices is not None:  # Shuffling, selecting and splitting leave the table as it is.
        lengths = lengths[dataset._indices.column(0).to_numpy()]
    return lambda indices: lengths[list(indices)].tolist()


def stored_tokens(dataset: Any, indices: Sequence[int]) -> list[bytes] | None:
    """The `input_ids` of examples that have `stored_lengths`, as a `PrefixTree` takes them, if they are plain rows."""
    if isinstance(dataset, Subset):
        return stored_tokens(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    try:
        if isinstance(dataset, list | tuple):
            return [as_bytes(dataset[index]["input_ids"]) for index in indices]
        column = dataset.data.column("input_ids")
        places = indices if dataset._indices is None else dataset._indices.column(0).take(list(indices)).to_pylist()
        return [as_bytes(column[place].values.to_numpy()) for place in places]
    except (TypeError, ValueError, AttributeError):  # Such as several rows in an example, or none.
        return None
