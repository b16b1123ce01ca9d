"""The exact step for a model and a loader that Accelerate has prepared."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import nn

from wholebatch import step
from wholebatch.check import Report
from wholebatch.distributed.wrappers import is_deepspeed
from wholebatch.errors import notice
from wholebatch.integrations.loaders import Windows
from wholebatch.integrations.require import require
from wholebatch.objectives import Callback, Objective
from wholebatch.terms import Result

require("accelerate", "accelerate")

__all__ = ["Step"]


class Step(step.Step):
    """`wholebatch.Step` with the accelerator's precision, loss scaler and engine.

    `backward` takes the place of `accumulate`, the forward pass and `accelerator.backward`. Each call is a whole
    batch: the optimizer then steps, and a prepared scheduler advances once, whatever the number of processes.

        step = Step(accelerator, model, objective)
        for window in step.windows(loader):
            step.backward(window)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    The keywords are those of `wholebatch.Step`.
    """

    def __init__(
        self,
        accelerator: Any,
        model: nn.Module,
        objective: Objective,
        *,
        micro_rows: int | None = None,
        micro_tokens: int | None = None,
        memory: float | None = None,
        fast: bool = True,
        batch_norm: Literal["exact", "per-pass"] = "exact",
    ) -> None:
        require_data_parallel(accelerator)
        if accelerator.has_lomo_optimizer:
            raise ValueError("LOMO updates the weights in every backward pass, so it never sees a whole batch.")
        if isinstance(model, nn.DataParallel):
            notice("The step uses one GPU per process. To use them all, start the script with torchrun.")
            model = model.module
        super().__init__(
            model,
            objective,
            micro_rows=micro_rows,
            micro_tokens=micro_tokens,
            memory=memory,
            scaler=accelerator.scaler,
            fast=fast,
            batch_norm=batch_norm,
        )
        self._accelerator, self._model = accelerator, model

    def windows(self, loader: Iterable[Any], n: int | None = None) -> Windows:
        """Up to `n` batches at a time, by default `gradient_accumulation_steps`, with each row once in an epoch."""
        return Windows(loader, self._accelerator.gradient_accumulation_steps if n is None else n)

    def backward(self, batch: Any) -> Result:
        accelerator = self._accelerator
        with accelerator.autocast():
            result = super().backward(batch)
        _end_of_batch(accelerator)
        if accelerator.scaler is not None and not any(result.counts.values()):
            # A scaler refuses to step without gradients, but skips a step that has an infinite one.
            parameter = next(parameter for parameter in self._model.parameters() if parameter.requires_grad)
            parameter.grad = torch.full_like(parameter, torch.inf)
        if is_deepspeed(self._model):  # Its prepared optimizer and scheduler do nothing.
            self._model.step()  # type: ignore[operator]
        return result

    def evaluate(self, batch: Any) -> Result:
        with self._accelerator.autocast():
            return super().evaluate(batch)

    def map(self, fn: Callback, batch: Any) -> Any:
        with self._accelerator.autocast():
            return super().map(fn, batch)

    def call(self, fn: Callback, batch: Any = None) -> Any:
        with self._accelerator.autocast():
            return super().call(fn, batch)

    def check(self, batch: Any) -> Report:
        with self._accelerator.autocast():
            return super().check(batch)


def require_data_parallel(accelerator: Any) -> None:
    if getattr(accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
        raise ValueError("Tensor, context and sequence parallelism are not supported. Use DDP, FSDP2 or ZeRO.")


def _end_of_batch(accelerator: Any) -> None:
    """Prepared optimizers act only while gradients count as synchronised, and schedulers step once per process
    unless they take the batch to be split."""
    accelerator.sync_gradients = True
    for scheduler in accelerator._schedulers:
        scheduler.split_batches = True
