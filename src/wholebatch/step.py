"""The algorithm: count, plan, run, reduce."""

from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from wholebatch._patch import swapped
from wholebatch._state import Snapshot, warn_of_batch_norm, with_statistics
from wholebatch.batching import pytree
from wholebatch.batching.budget import MemoryBudget, MicroBatch
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.cache import Cache
from wholebatch.check import Report, check
from wholebatch.distributed import engine_for
from wholebatch.distributed.communicator import Retry
from wholebatch.fast import flash
from wholebatch.fast.cpu import dropout, products
from wholebatch.objectives import Callback, Coupled, Mean, ModelContext, Objective
from wholebatch.terms import Result, Terms, global_counts, read_counts


class Step:
    """Computes what one device with unlimited memory would, from the whole global batch in one pass.

    Every process of the group builds the step, and makes each call with its own share of the batch.

    Args:
        model: Any module tree. Whatever no engine owns is broadcast now, and reduced once per step.
        objective: A `Mean`, a `Coupled`, or one from `wholebatch.losses`.
        micro_rows: At most this many rows in a pass.
        micro_tokens: At most this many tokens in a pass, padding included. With neither limit, passes get a size
            that fits and is fast.
        memory: Bytes that this process may use on its device in all. Default: most of what is free.
        scaler: For fp16. Gradients are then scaled as usual.
        group: The data-parallel process group. Default: the world.
        fast: False turns off every rewrite of the model's code, the objective's included.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        *,
        micro_rows: int | None = None,
        micro_tokens: int | None = None,
        memory: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
        group: dist.ProcessGroup | None = None,
        fast: bool = True,
    ) -> None:
        if not isinstance(objective, Objective):
            raise TypeError(f"The objective must be a Mean, a Coupled or from wholebatch.losses, not {objective!r}.")
        self._engine = engine_for(model, group, scaler)
        self._comm = self._engine.comm
        self._budget = MemoryBudget(self._engine.module, micro_rows, micro_tokens, memory)
        self._batcher = MicroBatcher(self._budget, self._comm, self._engine.lockstep)
        self._objective, self._fast = objective, fast
        self._bound: Mean | Coupled | None = None
        self._told_batch_norm = False

    def backward(self, batch: Any) -> Result:
        """Add the gradient of the whole global batch to every parameter. After an error nothing was added."""
        return self._run(self._bind(batch), batch, train=True)

    def evaluate(self, batch: Any) -> Result:
        """The loss of the whole global batch, without gradients. The model stays in the mode that it is in."""
        return self._run(self._bind(batch), batch, train=False)

    def check(self, batch: Any) -> Report:
        """Compare the planned cut with one plain pass, on as many rows as fit. It leaves no trace."""
        plain = self._objective._plain(ModelContext.of(self._engine, self._batcher, batch))
        return check(self._run, self._bind(batch), plain, batch, self._engine, self._batcher)

    def _mean(self, objective: Mean, batch: Any) -> Result:
        """Count first. Then each pass's total over the global count is a part of the loss, and parts add up."""
        passes = self._batcher.passes("", batch, objective._layout)
        found = pytree.fetched(
            {at: objective.count(micro.batch) for at, micro in enumerate(passes) if not micro.is_dummy}
        )
        counts = [read_counts(found[at]) if at in found else {} for at in range(len(passes))]
        terms = Terms(objective.weights, global_counts(counts, self._comm), divide=True)
        with self._engine.reducing():
            for micro, count in zip(passes, counts, strict=True):
                own = None if objective._finite else count
                loss = terms.add(self._forward(objective.total, micro), own, share=0 if micro.is_dummy else 1)
                self._engine.backward(loss, last=micro is passes[-1])
                del loss
        return terms.result(self._comm)

    def _coupled(self, objective: Coupled, batch: Any) -> Result:
        """Encode, differentiate the loss by the representations, then send that gradient through each pass."""
        passes, others = objective._cut(batch, self._batcher)
        part, count = objective._tuning.part, objective._tuning.count

        def forward(micro: MicroBatch, phase: str) -> Any:
            return self._forward(objective.encoders[micro.stream], micro, phase)

        cache = Cache(forward, self._engine, self._budget)
        cache.encode(list(chain(*passes.values())))
        whole = cache.gather(others, list(passes), objective._tuning.on_host)

        counts = read_counts(count(whole) if count and cache.rows else cache.rows)
        terms = Terms(objective.weights, counts, divide=False)
        if not terms.empty:
            with self._comm.timer("forward"):
                value = self._engine.call(partial(part, own=cache.own) if part else objective.loss, whole)
            self._engine.backward(terms.add(value, share=1 if part else 1 / self._comm.size))
            del value, whole
        result = terms.result(self._comm)

        cache.collect(parts=part is not None)
        with self._engine.reducing():
            for surrogate, last in cache.surrogates():
                self._engine.backward(surrogate, last)
                del surrogate
        return result

    def _forward(self, callback: Callback, micro: MicroBatch, phase: str = "forward") -> Any:
        self._comm.timer.counts.update(passes=phase == "forward")
        with self._comm.timer(phase), self._budget.watch(micro):
            return self._engine.call(callback, pytree.fresh(micro.batch, self._devices[0]))

    def _run(self, objective: Mean | Coupled, batch: Any, train: bool) -> Result:
        """One step, begun again with smaller passes whenever a process runs out of memory."""
        module, self._devices = self._engine.module, self._engine.devices
        self._told_batch_norm = self._told_batch_norm or warn_of_batch_norm(module)
        start = Snapshot(self._devices, with_statistics(module))
        swaps = [*dropout.swaps(module), *products.swaps(self._devices[0])] if self._fast else []
        attention = flash.without_cudnn if self._fast else nullcontext
        while True:
            self._budget.begin(self._devices)
            torch.clear_autocast_cache()  # It may hold weights from before the last update, or without a graph.
            try:
                with self._engine.step(self._budget.shrink, train), swapped(swaps), attention():
                    if isinstance(objective, Mean):
                        return self._mean(objective, batch)
                    return self._coupled(objective, batch)
            except Retry:
                start.restore()
            finally:
                torch.clear_autocast_cache()

    def _bind(self, batch: Any) -> Mean | Coupled:
        if self._bound is None:
            probe = ModelContext.of(self._engine, self._batcher, batch)
            self._bound = self._objective._bind(probe) if self._fast else self._objective._plain(probe)
        return self._bound
