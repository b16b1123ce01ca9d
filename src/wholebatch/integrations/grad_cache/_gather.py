"""Gathering rows from all processes, with the true gradient."""

from typing import Any

import torch
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns
from wholebatch.batching.gather import gather
from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.graph import nodes_behind
from wholebatch.errors import notice


def gather_rows(tensor: Tensor, axis: int = 0) -> Tensor:
    """Equals `torch.cat` of every process's tensor, whose sizes may differ.

    Each process gets back the gradients of all processes' losses. Averaging over processes, as DDP and `GradCache`
    do, then gives the gradient of the loss that they share.
    """
    if Communicator().size == 1 or tensor.ndim == 0:
        return tensor
    return _Gather.apply(tensor.movedim(axis, 0)).movedim(0, axis)


def warn_of_factor(loss: Any) -> Any:
    """Give a notice if a loss on gathered rows was last multiplied by the number of processes. Returns the loss."""
    node: Any = getattr(loss, "grad_fn", None)
    if (size := Communicator().size) > 1 and node is not None and node.name().startswith("MulBackward"):
        factor = node._saved_other
        constant = factor is not None and torch.as_tensor(factor).is_cpu and torch.as_tensor(factor).tolist() == size
        if constant and any(hasattr(part, "own") for part in nodes_behind([loss])):
            notice(
                f"The loss is multiplied by {size}, the number of processes, which makes its gradient {size} times as "
                "large. The original package needed that factor, but here gathered rows get their whole gradient. "
                "Remove it.",
                once=True,
            )
    return loss


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        comm = Communicator()
        comm.model_device = tensor.device
        whole = gather({"": Columns.of(tensor.detach())}, comm, lambda _: tensor.device)[""]
        ctx.own, ctx.shape = whole.own, tensor.shape
        return whole.columns.tree

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        total = Communicator().sum_(grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True))
        return total[(ctx.own, *pytree.corner(ctx.shape[1:]))].reshape(ctx.shape).to(grad.dtype)
