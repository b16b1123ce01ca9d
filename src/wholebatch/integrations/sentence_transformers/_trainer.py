"""The trainer, for runs on several processes that must not lose the last rows of an epoch."""

from contextlib import AbstractContextManager
from typing import Any

import sentence_transformers
from transformers import TrainerCallback
from transformers.training_args import ParallelMode

from wholebatch.integrations.sentence_transformers._caching import MIXED_COLUMNS, Caching
from wholebatch.integrations.transformers.feeding import EachRowOnce
from wholebatch.swaps import swapped


class SentenceTransformerTrainer(EachRowOnce, sentence_transformers.SentenceTransformerTrainer):
    """Trains on the short last batch, which the stock trainer drops whenever there are several processes.

    Its loss must be one of this module's with `gather_across_devices=True`, since a process may have no rows.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.add_callback(_ClearGradients())

    def _loading(self) -> AbstractContextManager[Any]:
        forced = self.args.parallel_mode is ParallelMode.DISTRIBUTED
        parts = [] if isinstance(self.loss, dict) else self.loss.modules()
        if self.args.world_size > 1 and not any(
            isinstance(part, Caching) and part.gather_across_devices for part in parts
        ):
            raise ValueError(
                "On several processes this trainer needs one cached loss from wholebatch, with "
                "gather_across_devices=True. The losses also work in the stock trainer."
            )
        sets = self.train_dataset.values() if isinstance(self.train_dataset, dict) else ()
        if self.args.world_size > 1 and len({len(data.column_names or ()) for data in sets}) > 1:
            raise ValueError(MIXED_COLUMNS)
        return swapped([(self.args, "dataloader_drop_last", self.args.dataloader_drop_last and not forced)])


class _ClearGradients(TrainerCallback):
    """Older stock trainers clear only the model's gradients, so those of a loss's own parameters pile up."""

    def on_step_end(self, *_: Any, optimizer: Any, **__: Any) -> None:
        optimizer.zero_grad()
