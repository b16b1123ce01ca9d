"""Feeding a Trainer's loop from shares that are not equally long."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch
import transformers.trainer
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns
from wholebatch.distributed.communicator import Communicator
from wholebatch.integrations.loaders import Unrepeated
from wholebatch.swaps import Swap, swapped


class NoRows(dict[str, Any]):
    """Stands for the batch that a process lacks at the end of an epoch. It has the keys of a real one."""


class EachRowOnce:
    """A mixin for trainers. No row is repeated, and the loop still runs equally often on every process."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        make = self.get_train_dataloader  # type: ignore[attr-defined]

        def unrepeated() -> Unrepeated:
            with self._loading():
                return Unrepeated(make(), for_trainer=True)

        # On the instance, so that it also surrounds a subclass's own loader.
        swaps: list[Swap] = [(self, "get_train_dataloader", unrepeated)]
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):  # Older loops call this function directly.
            swaps.append((transformers.trainer, "skip_first_batches", self.get_resumed_dataloader))
        with swapped(swaps):
            return super().train(*args, **kwargs)  # type: ignore[misc]

    def get_resumed_dataloader(self, dataloader: Unrepeated, num_batches: int) -> Unrepeated:
        return Unrepeated(dataloader.loader, skip=num_batches, for_trainer=True)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        comm = Communicator()
        with comm.propagate_errors():
            batches = list(islice(epoch_iterator, num_batches))
            lengths = comm.all_gather_or_raise(len(batches))
        if min(lengths) < max(lengths):
            with comm.propagate_errors():
                blanks: list[Any] = comm.all_gather_or_raise(blank(batches[-1]) if batches else {})
            batches += [NoRows(blanks[lengths.index(max(lengths))]) for _ in range(max(lengths) - len(batches))]
        return batches, None

    def _loading(self) -> AbstractContextManager[Any]:
        """Surrounds the making of a loader."""
        return nullcontext()


def blank(batch: Any) -> Any:
    """A batch's columns, without rows."""
    empty: dict[pytree.Path, Any] = {
        path: torch.empty(0, *column.shape[1:], dtype=column.dtype) if isinstance(column, Tensor) else []
        for path, column in Columns.of(batch).per_row.items()
    }
    return pytree.fill(batch, empty) if hasattr(batch, "keys") else {}
