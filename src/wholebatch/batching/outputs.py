"""The results of a stream's passes as one batch in the rows' own order, and each pass's part of a gradient by it."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.batching.budget import MicroBatch
from wholebatch.batching.columns import Columns, concat, require_same_shared


class PassOutputs:
    """What the callback `name` returned for one process's rows."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._results: dict[MicroBatch, Columns] = {}
        self._places: dict[MicroBatch, list[int]] = {}
        self._sending: set[torch.device] = set()

    def add(self, micro: MicroBatch, value: Any, to_host: bool = False) -> None:
        """With `to_host`, the result is for the caller. It begins to leave its GPU now, and `join` waits for that."""
        if micro.is_dummy:
            return
        result = Columns.of(value)
        result.require_aligned(f"The result of {self._name}", "It must be rows first.")
        if not result.per_row or (micro.cuttable and result.size != len(micro.rows)):
            raise ValueError(
                f"The result of {self._name} has {result.size} rows for {len(micro.rows)}. "
                "It must return tensors with one entry in their first dimension for each row."
            )
        if to_host:
            result.require_transparent(f"The result of {self._name}")
            leaving = {path: tensor for path, tensor in pytree.tensors(value).items() if tensor.is_cuda}
            result = result.with_leaves({path: tensor.to("cpu", non_blocking=True) for path, tensor in leaving.items()})
            self._sending |= {tensor.device for tensor in leaving.values()}
        self._results[micro] = result

    @torch.no_grad()
    def join(self, device: torch.device) -> Columns | None:
        """All rows, with other dimensions padded by zeros on the right. None if there are none."""
        if not self._results:
            return None
        for sender in self._sending:
            torch.cuda.current_stream(sender).synchronize()
        order: list[int] = []
        for _, micros in groupby(self._results, key=lambda micro: micro.part):
            start = len(order)
            for micro in micros:
                rows = micro.rows if micro.cuttable else range(self._results[micro].size)
                self._places[micro] = [start + row for row in rows]
                order += self._places[micro]
        require_same_shared(list(self._results.values()), f"The result of {self._name}")
        joined = concat(list(self._results.values()))
        self._results.clear()
        if order != sorted(order):
            joined = joined.take(sorted(range(len(order)), key=order.__getitem__))
        return joined.with_leaves({path: x.to(device) for path, x in pytree.tensors(joined.tree).items()})

    def split(self, micro: MicroBatch, grads: Mapping[pytree.Path, Tensor]) -> dict[pytree.Path, Tensor | float]:
        """From the gradient by what `join` gave. That by a shared value goes to the first pass alone."""
        found: dict[pytree.Path, Tensor | float] = dict.fromkeys(grads, 0.0)
        for path, grad in () if micro.is_dummy else grads.items():
            if grad.ndim:
                found[path] = grad[pytree.moved(torch.tensor(self._places[micro], dtype=torch.long), grad.device)]
            elif micro is next(iter(self._places)):
                found[path] = grad
        return found
