"""Evaluation data in chunks, and multiple-choice accuracy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from wholebatch.batching.shares import Rows
from wholebatch.data.chat.batches import arrays, lengths, padded
from wholebatch.training.recipe import Evaluator, Example

_CHUNK = 1024  # Rows that all processes together have in memory at a time.


def chunks(dataset: Dataset, evaluator: Evaluator) -> Iterator[list[Example]]:
    """This process's share of successive parts of a data set. Every process gets equally many, empty or not."""
    costs, source = lengths(dataset), arrays(dataset)
    for start in range(0, len(dataset), _CHUNK):
        part = slice(start, start + _CHUNK)
        yield evaluator.load(source, range(len(dataset))[part], costs[part].tolist())


def accuracy(questions: Dataset, evaluator: Evaluator) -> float:
    """A question counts as right if its answer's letter is the likeliest of its letters to follow "Answer:"."""
    right = (evaluator.encode(_is_right, Rows(mine, _collate)) for mine in chunks(questions, evaluator))
    return sum(int(some.sum()) for some in right) / len(questions)


def _collate(examples: list[Example]) -> dict[str, Tensor]:
    width = max(len(example["letters"]) for example in examples)
    # A repeated letter cannot win, since `argmax` takes the first of equals.
    letters = [np.resize(example["letters"], width) for example in examples]
    answers = [example["answer"] for example in examples]
    inputs = padded([example["input_ids"] for example in examples])
    return inputs | {"letters": torch.from_numpy(np.array(letters, np.int64)), "answer": torch.tensor(answers)}


def _is_right(model: Any, batch: dict[str, Tensor]) -> Tensor:
    ids, mask = batch["input_ids"], batch["attention_mask"]

    def last(states: Tensor) -> Tensor:
        return states if states.shape[1] == 1 else states[torch.arange(len(ids)), mask.sum(1) - 1, None]

    # The logits of all positions could take more memory than the model.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: (last(args[0]), *args[1:])):
        logits = last(model(input_ids=ids, attention_mask=mask, use_cache=False).logits)[:, 0]
    return (logits.gather(1, batch["letters"]).argmax(1) == batch["answer"]).long()
