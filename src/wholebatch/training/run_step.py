"""What the training loop needs of a step beyond its public methods."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from wholebatch._timer import PhaseTimer
from wholebatch.batching.shares import Rows
from wholebatch.objectives import Callback, Coupled
from wholebatch.step import Step


class RunStep(Step):
    @property
    def timer(self) -> PhaseTimer:
        return self._comm.timer

    @property
    def lockstep(self) -> bool:
        """Whether the processes run each pass together, as those of a sharded model do."""
        return self._engine.lockstep

    def is_memory_bound(self, device: torch.device, tokens: int) -> bool:
        """Whether memory keeps this process's passes below that size."""
        self._budget.begin([device])
        return self._budget.is_memory_bound(tokens)

    def prepare(self, batch: Any) -> None:
        """Plan, collate and pack the batch of the next `backward`. Another thread may call this during a step."""
        if self._bound is not None:
            self._bound._ahead(batch, self._batcher, self._comm.model_device)

    def forget_sizes(self) -> None:
        self._budget.forget()

    def encode(self, callback: Callback, share: Rows) -> Any:
        found: list[Any] = []

        def keep(model: Any, batch: Mapping[str, Any]) -> Tensor:
            found.append(batch["rows"])
            return torch.zeros(())

        self._run(Coupled({"rows": callback}, keep), {"rows": share}, train=False)
        return found[-1]

    def call(self, callback: Callback, batch: Any) -> Any:
        with torch.no_grad():
            return self._engine.call(callback, batch)
