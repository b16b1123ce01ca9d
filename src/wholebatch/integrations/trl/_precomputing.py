"""`precompute_ref_log_probs` on the fast paths."""

from functools import cache
from typing import Any, ClassVar

import torch
from torch import nn

from wholebatch.batching import pytree
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.trl._stock_loss import StockLoss, Table
from wholebatch.losses import causal_lm
from wholebatch.swaps import swapped


class Precomputing(StockLoss):
    _stands_for: ClassVar[Any]
    compute_ref_log_probs: Any

    def _sums(self, step: Step, tables: list[Table]) -> list[Table]:
        """For each table, the one or two columns that TRL's `compute_ref_log_probs` returns."""
        raise NotImplementedError

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        stock = self.compute_ref_log_probs
        step_for = cache(lambda model: Step(self.accelerator, model, causal_lm(), **self._options))

        def fast(model: nn.Module, batch: Any) -> Any:
            if not batch.keys() <= self._columns:
                return stock(model, batch)
            step = step_for(model) if self.ref_model is None else self._reference_step
            [sums] = self._sums(step, [self._table(pytree.fresh(batch, torch.device("cpu")))])
            return (*(x.to(self.accelerator.device) for x in sums.values()), None)[:2]

        plain = self._is_plain() and getattr(stock, "__func__", None) is self._stands_for.compute_ref_log_probs
        with swapped([(self, "compute_ref_log_probs", fast)] if plain else []):
            dataset = super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]
        self.__dict__.pop("_reference_step", None)  # TRL may free the reference.
        return dataset
