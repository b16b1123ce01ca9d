"""Gathering rows from all processes, with the true gradient."""

from typing import Any

import torch
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns
from wholebatch.batching.gather import gather
from wholebatch.distributed.communicator import Communicator


def gather_rows(tensor: Tensor, axis: int = 0) -> Tensor:
    """Equals `torch.cat` of every process's tensor, whose sizes may differ.

    Each process gets back the gradients of all processes' losses. Averaging over processes, as DDP and `GradCache`
    do, then gives the gradient of the loss that they share.
    """
    if Communicator().size == 1 or tensor.ndim == 0:
        return tensor
    return _Gather.apply(tensor.movedim(axis, 0)).movedim(0, axis)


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
