"""The exact step for a `LightningModule`, on one device or under the DDP strategy."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from wholebatch import step
from wholebatch.batching.columns import Columns
from wholebatch.batching.shares import Window
from wholebatch.check import Report
from wholebatch.distributed.wrappers import refuse_deepspeed, skip_ddp_reduction
from wholebatch.integrations.deferred import Deferred, has_other_gradient, scalar
from wholebatch.integrations.loaders import Windows, ends_with_repeat, in_order, repeats
from wholebatch.integrations.require import require
from wholebatch.objectives import Callback, Objective
from wholebatch.terms import Result

require("lightning", "lightning", "pytorch_lightning")

__all__ = ["Step", "windows"]

windows = Windows


class Step:
    """`wholebatch.Step` for a module that Lightning trains. The objective's callbacks get that module.

        def __init__(self):
            self.step = Step(self, objective)

        def training_step(self, batch, index):
            return self.step.loss(batch)

    The keywords are those of `wholebatch.Step`.
    """

    def __init__(
        self,
        module: Any,
        objective: Objective,
        *,
        micro_rows: int | None = None,
        micro_tokens: int | None = None,
        memory: float | None = None,
        fast: bool = True,
        batch_norm: Literal["exact", "per-pass"] = "exact",
    ) -> None:
        if not hasattr(module, "automatic_optimization"):
            raise TypeError(f"The first argument must be the LightningModule, not {type(module).__name__}.")
        self._module, self._objective = module, objective
        self._limits: dict[str, Any] = {"micro_rows": micro_rows, "micro_tokens": micro_tokens, "memory": memory}
        self._limits |= {"fast": fast, "batch_norm": batch_norm}
        self._session: _Session | None = None
        self.result: Result | None = None
        """Of the latest whole training batch."""

    def loss(self, batch: Any) -> Tensor:
        """What `training_step` returns under automatic optimisation. It must be the only source of gradients.

        The global batch is that of `accumulate_grad_batches` calls on all processes. Until the last of them, the
        value is the loss of the batch before, and has no gradient.
        """
        session, trainer = self._current(), self._module.trainer
        if not trainer.training:
            return scalar(self._module, self.evaluate(batch).loss)
        if session.deferred is None:
            raise RuntimeError("Under manual optimisation, call `backward(batch)` and then step the optimizer.")
        session.window.append(_unrepeated(trainer, batch))
        skip_ddp_reduction(session.wrapper)  # The step reduces the gradient.
        if _accumulating(trainer):
            return scalar(self._module, self.result.loss if self.result else 0.0).requires_grad_()
        window, session.window = session.window, Window()
        # Lightning divides whatever is returned by the number of accumulated batches.
        loss, self.result = session.deferred.loss(window, factor=trainer.accumulate_grad_batches)
        return loss

    def backward(self, batch: Any) -> Result:
        """Under manual optimisation, add the gradient of the whole global batch to every parameter."""
        if self._module.automatic_optimization:
            raise RuntimeError(
                "Lightning would clear this gradient. Return `step.loss(batch)` from training_step, or set "
                "`self.automatic_optimization = False` and step the optimizer yourself."
            )
        self.result = self._current().step.backward(_unrepeated(self._module.trainer, batch))
        return self.result

    def evaluate(self, batch: Any) -> Result:
        """The loss of one batch of every process, without gradients."""
        with torch.inference_mode(False):  # What a step prepares at its first use must serve for training too.
            return self._current().step.evaluate(_unrepeated(self._module.trainer, batch))

    def map(self, fn: Callback, batch: Any) -> Any:
        """As `wholebatch.Step.map`."""
        with torch.inference_mode(False):
            return self._current().step.map(fn, batch)

    @property
    def optimizations(self) -> dict[str, str]:
        """As `wholebatch.Step.optimizations`."""
        return self._session.step.optimizations if self._session else {}

    def check(self, batch: Any) -> Report:
        """As `wholebatch.Step.check`."""
        return self._current().step.check(batch)

    def __getstate__(self) -> dict[str, Any]:
        """Modules get pickled and copied, which process groups cannot be."""
        return vars(self) | {"_session": None}

    def _current(self) -> "_Session":
        """Only now is the module on its device and in its process group."""
        session, trainer = self._session, self._module.trainer
        if session is None or session.trainer is not trainer or session.wrapper is not trainer.strategy.model:
            session = self._session = _Session(self._module, self._objective, self._limits)
        return session


class _Session:
    """What lasts as long as one trainer's set-up of the module."""

    def __init__(self, module: Any, objective: Objective, limits: dict[str, Any]) -> None:
        self.trainer, self.wrapper = module.trainer, module.trainer.strategy.model
        refuse_deepspeed(self.wrapper)
        self.window = Window()
        self.deferred = Deferred(self.wrapper, objective, **limits) if module.automatic_optimization else None
        if self.deferred:
            self.trainer.strategy.pre_backward = partial(_require_alone, self.trainer.strategy.pre_backward)
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self.step = self.deferred.step if self.deferred else step.Step(self.wrapper, objective, scaler=scaler, **limits)


def _unrepeated(trainer: Any, batch: Any) -> Any:
    """`batch` without the row that the distributed sampler repeats at the end of an epoch.

    Where that row could not be found, it refuses at the first batch, not at the last.
    """
    loaders, seen = _position(trainer)
    if not any(map(repeats, loaders)):
        return batch
    loader, columns, rows = loaders[0], Columns.of(batch), None
    if len(loaders) == 1 and in_order(loader):
        left = len(loader.batch_sampler.sampler) - (seen - 1) * loader.batch_sampler.batch_size
        rows = min(loader.batch_sampler.batch_size, left)
    if rows is None or not columns.aligned or columns.size != rows:
        raise ValueError(
            "The distributed sampler repeats examples to even out the processes. They can be left out only from one "
            "loader with a batch_size, whose batches have one row for each example. Return windows(loader, 1) from "
            "wholebatch.integrations.lightning, with a DistributedSampler in the loader, or wholebatch.Batches."
        )
    if rows < left or not ends_with_repeat(loader):
        return batch
    return columns.take(range(rows - 1)).tree if rows > 1 else Window()


def _position(trainer: Any) -> tuple[list[Any], int]:
    """The loaders that the present batch is from, and how many batches they have given in this epoch."""
    if trainer.training:
        return trainer.fit_loop._combined_loader.flattened, trainer.fit_loop.epoch_loop.batch_progress.current.ready
    if trainer.predicting:
        return [], 0
    loop = trainer._evaluation_loop
    loaders, seen = loop._combined_loader.flattened, loop.batch_progress.current.ready
    for loader, length in zip(loaders, loop.max_batches, strict=True) if loop._is_sequential else ():
        if seen <= length:
            return [loader], seen
        seen -= length
    return loaders, seen


def _require_alone(pre_backward: Callable[[Tensor], None], loss: Tensor) -> None:
    if has_other_gradient(loss):
        raise ValueError(
            "training_step added a term to step.loss(batch). Its gradient would be neither that of the whole batch nor "
            "reduced over the processes. Put every term into the objective."
        )
    pre_backward(loss)


def _accumulating(trainer: Any) -> bool:
    return trainer.fit_loop._should_accumulate()
