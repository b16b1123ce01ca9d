"""Tokenised rows as tensors, and their division among processes for evaluation."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch import Tensor

from wholebatch.data.chat.targets import IGNORED
from wholebatch.training.recipe import Evaluator, Example

_CHUNK = 1024  # Rows that all processes together have in memory at a time.


def lengths(dataset: Dataset) -> np.ndarray:
    """Each row's tokens, from the column's offsets."""
    return pc.list_value_length(dataset.data.column("input_ids")).to_numpy()


def arrays(dataset: Dataset) -> Dataset:
    """The data set with arrays for lists, so that loading a row makes no Python object for each token."""
    return dataset.with_format("numpy")


def padded(rows: Sequence[Sequence[int]], side: str = "right") -> dict[str, Tensor]:
    """A model's inputs. The mask marks the padding, so the tokenizer needs no token for it."""
    sizes = np.array([len(row) for row in rows])
    mask = np.arange(sizes.max())[:: 1 if side == "right" else -1] < sizes[:, None]
    return {"input_ids": _spread(rows, mask, 0), "attention_mask": torch.from_numpy(mask.astype(np.int64))}


def collate(examples: list[Example]) -> dict[str, Tensor]:
    inputs = padded([example["input_ids"] for example in examples])
    mask = inputs["attention_mask"].numpy() != 0
    return inputs | {"labels": _spread([example["labels"] for example in examples], mask, IGNORED)}


def chunks(dataset: Dataset, evaluator: Evaluator) -> Iterator[list[Example]]:
    """This process's share of successive parts of a data set. Every process gets equally many, empty or not."""
    costs, source = lengths(dataset), arrays(dataset)
    for start in range(0, len(dataset), _CHUNK):
        part = slice(start, start + _CHUNK)
        yield evaluator.load(source, range(len(dataset))[part], costs[part].tolist())


def _spread(rows: Sequence[Sequence[int]], mask: np.ndarray, fill: int) -> Tensor:
    """The rows' values where `mask` is set, and `fill` elsewhere."""
    values = np.full(mask.shape, fill, np.int64)
    values[mask] = np.concatenate(rows)
    return torch.from_numpy(values)
