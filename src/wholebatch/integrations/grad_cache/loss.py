"""Contrastive losses over the dot products of queries and documents."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch.distributed.communicator import Communicator
from wholebatch.integrations.grad_cache._gather import gather_rows

__all__ = ["ContrastiveLossWithQueryClosure", "DistributedContrastiveLoss", "SimpleContrastiveLoss"]


class SimpleContrastiveLoss:
    """Equals `cross_entropy(scale * x @ y.T, target)`.

    Without `target`, each query's positive is followed in `y` by its `n_hard_negatives` negatives. `scale` may be a
    parameter.
    """

    def __init__(self, n_hard_negatives: int = 0, *, scale: float | Tensor = 1.0) -> None:
        self.target_per_qry, self._scale = n_hard_negatives + 1, scale

    def __call__(self, x: Tensor, y: Tensor, target: Tensor | None = None, reduction: str = "mean") -> Tensor:
        if target is None:
            if len(y) != len(x) * self.target_per_qry:
                raise ValueError(
                    f"{len(x)} queries with {self.target_per_qry - 1} hard negatives each need "
                    f"{len(x) * self.target_per_qry} documents, not {len(y)}. Set n_hard_negatives, or pass target."
                )
            target = torch.arange(len(x), device=x.device) * self.target_per_qry
        return F.cross_entropy(self._scale * (x @ y.T), target, reduction=reduction)


class DistributedContrastiveLoss(SimpleContrastiveLoss):
    """The same loss over the rows of all processes, in rank order. `target` refers to that whole batch."""

    def __init__(self, n_hard_negatives: int = 0, *, scale: float | Tensor = 1.0) -> None:
        super().__init__(n_hard_negatives, scale=scale)
        comm = Communicator()
        self.rank, self.word_size = comm.rank, comm.size  # Spelt as in the original.

    def __call__(self, x: Tensor, y: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().__call__(self.gather_tensor(x), self.gather_tensor(y), *args, **kwargs)

    def gather_tensor(self, t: Tensor) -> Tensor:
        return gather_rows(t)


class ContrastiveLossWithQueryClosure(SimpleContrastiveLoss):
    """Takes queries and documents, or only documents and a `query_closure()` that encodes queries with a graph."""

    def __call__(  # type: ignore[override]
        self,
        *reps: Tensor,
        query_closure: Callable[[], Tensor] | None = None,
        target: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        if len(reps) + (query_closure is not None) != 2:
            raise ValueError("Pass the queries and the documents, or the documents and query_closure.")
        x, y = reps if query_closure is None else (query_closure(), *reps)
        return super().__call__(x, y, target, reduction)
