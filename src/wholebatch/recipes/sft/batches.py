"""Tokenised rows as tensors, and their division among processes for evaluation."""

from collections.abc import Iterator, Sequence

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from wholebatch.recipes.recipe import Evaluator, Example
from wholebatch.recipes.sft.targets import IGNORED

_CHUNK = 1024  # Rows that are in memory at a time.


def length(example: Example) -> int:
    return len(example["input_ids"])


def padded(rows: Sequence[list[int]], side: str = "right") -> dict[str, Tensor]:
    """A model's inputs. The mask marks the padding, so the tokenizer needs no token for it."""
    return {"input_ids": _stack(rows, 0, side), "attention_mask": _stack([[1] * len(row) for row in rows], 0, side)}


def collate(examples: list[Example]) -> dict[str, Tensor]:
    labels = _stack([example["labels"] for example in examples], IGNORED, "right")
    return padded([example["input_ids"] for example in examples]) | {"labels": labels}


def chunks(dataset: Dataset, evaluator: Evaluator) -> Iterator[list[Example]]:
    """This process's share of successive parts of a data set. Every process gets equally many, empty or not."""
    for start in range(0, len(dataset), _CHUNK):
        examples = dataset.__getitems__(list(range(start, min(start + _CHUNK, len(dataset)))))
        yield evaluator.mine(examples, [length(example) for example in examples])


def _stack(rows: Sequence[list[int]], filler: int, side: str) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side)
