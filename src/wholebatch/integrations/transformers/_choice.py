"""The step that a trainer runs, and how its batches become that step's share."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns
from wholebatch.batching.shares import Piece, Window
from wholebatch.distributed.communicator import Communicator
from wholebatch.errors import notice
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.loaders import is_separable
from wholebatch.integrations.transformers._heads import Spans, objective_for
from wholebatch.objectives import Bound, Coupled, Mean, Objective, Summed
from wholebatch.terms import Result

_TEXT = {"input_ids", "attention_mask", "position_ids", "labels"}


class Choice:
    """Every process makes it from its first batches, and gets the same."""

    def __init__(
        self, trainer: Any, batches: list[Any], objective: Objective | None, options: Mapping[str, Any], fit: bool
    ) -> None:
        """`fit` asks for passes that fit, even where the trainer's own loss would run on its batches as they are."""
        self._trainer, self._given, self.model = trainer, objective is not None, trainer.model_wrapped
        self._limited = fit or any(options[name] for name in ("micro_rows", "micro_tokens", "memory"))
        self.training = trainer.model.training
        self._own = None if objective else trainer._own_objective(batches)
        self._objective = objective or self._own or objective_for(trainer, list(map(trainer._on_host, batches)))
        self._step = Step(trainer.accelerator, self.model, self._objective, **options)

    def backward(self, batches: list[Any]) -> Result:
        return self._run(self._step.backward, batches)

    def evaluate(self, batches: list[Any]) -> Result:
        return self._run(self._step.evaluate, batches)

    def spans_batches(self, result: Result) -> bool:
        """Whether the loss of a data set is other than a weighted mean of its batches' losses."""
        balanced = not isinstance(self._objective, Bound) and "balance" in result.terms
        return balanced or isinstance(self._objective, Summed | Spans)

    def _run(self, method: Callable[[Any], Result], batches: list[Any]) -> Result:
        if self._own is None:
            return method(self._share(batches))
        result = method(self._trainer._own_share(self._step, batches))
        self._trainer._own_result(result)
        return result

    def _share(self, batches: list[Any]) -> Window:
        batches = list(map(self._trainer._on_host, batches))
        if isinstance(self._objective, Spans):
            batches = _widened(batches, self._objective.pad_token_id)
        return Window(map(self._part, batches))

    def _part(self, batch: Any) -> Any:
        objective = self._objective
        if isinstance(objective, Coupled) or not (isinstance(objective, Bound) or "input_ids" in batch):
            return batch  # Its streams are cut one by one.
        if not is_separable(batch):
            if self._limited:
                notice(
                    "The trainer's batches have several rows for an example, or media beside their text, so each runs "
                    "in one pass. For smaller ones, lower per_device_train_batch_size and accumulate more.",
                    once=True,
                )
            return Piece(batch)
        cut = self._given or self._limited or (not isinstance(objective, Mean) and batch.keys() <= _TEXT)
        return batch if cut else Piece(batch)


def _widened(batches: list[Any], pad_token_id: int) -> list[Any]:
    """As wide as the widest batch of any process, as if all the rows had been collated together."""
    widths = [batch["input_ids"].shape[1] for batch in batches if "input_ids" in batch]
    widest = max(Communicator().all_gather_or_raise(max(widths, default=0)))

    def padded(batch: Any) -> Any:
        shape = batch["input_ids"].shape
        columns = {path: x for path, x in Columns.of(batch).per_row.items() if getattr(x, "shape", None) == shape}
        fillers = dict.fromkeys(columns, 0) | {("input_ids",): pad_token_id}
        wide = {path: F.pad(x, (0, widest - shape[1]), value=fillers[path]) for path, x in columns.items()}
        return pytree.fill(batch, wide)

    return [padded(batch) if "input_ids" in batch else batch for batch in batches]
