"""Tokenised rows as tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch import Tensor

from wholebatch.data.chat.targets import IGNORED


def lengths(dataset: Dataset) -> np.ndarray:
    """Each row's tokens, from the column's offsets. Those that its sequences share count once."""
    return pc.list_value_length(dataset.data.column("input_ids")).to_numpy()


def distinct_tokens(dataset: Dataset) -> list[int]:
    return pc.unique(pc.list_flatten(dataset.data.column("input_ids"))).to_pylist()


def sequence_lengths(dataset: Dataset) -> np.ndarray:
    """Of the sequences of all rows, in no order."""
    if "branches" not in dataset.column_names:
        return lengths(dataset)
    branches = dataset.data.column("branches")
    single = lengths(dataset)[pc.list_value_length(branches).to_numpy() == 0]
    return np.concatenate([single, pc.list_flatten(branches).to_numpy()[::3]])


def sequences(example: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The `input_ids` and `labels` of each sequence of a `TokenisedRow`."""
    ids, labels, branches = example["input_ids"], example["labels"], example.get("branches", ())
    if not len(branches):
        yield {"input_ids": ids, "labels": labels}
        return
    ids, labels = np.asarray(ids), np.asarray(labels)
    tokens = ids[:0]
    for length, shared, prompt in np.reshape(branches, (-1, 3)):
        (own, ids), (targets, labels) = np.split(ids, [length - shared]), np.split(labels, [length - prompt])
        tokens = np.concatenate([tokens[:shared], own])
        yield {"input_ids": tokens, "labels": np.concatenate([np.full(prompt, IGNORED), targets])}


def arrays(dataset: Dataset) -> Dataset:
    """The data set with arrays for lists, so that loading a row makes no Python object for each token."""
    return dataset.with_format("numpy")


def padded(rows: Sequence[Sequence[int]], side: str = "right") -> dict[str, Tensor]:
    """A model's inputs. The mask marks the padding, so the tokenizer needs no token for it."""
    sizes = np.array([len(row) for row in rows])
    mask = np.arange(sizes.max())[:: 1 if side == "right" else -1] < sizes[:, None]
    return {"input_ids": _scattered(rows, mask, 0), "attention_mask": torch.from_numpy(mask.astype(np.int64))}


def collate(examples: list[dict[str, Any]]) -> dict[str, Tensor]:
    inputs = padded([example["input_ids"] for example in examples])
    mask = inputs["attention_mask"].numpy() != 0
    return inputs | {"labels": _scattered([example["labels"] for example in examples], mask, IGNORED)}


def _scattered(rows: Sequence[Sequence[int]], mask: np.ndarray, fill: int) -> Tensor:
    """The rows' values where `mask` is set, and `fill` elsewhere."""
    values = np.full(mask.shape, fill, np.int64)
    values[mask] = np.concatenate(rows)
    return torch.from_numpy(values)
