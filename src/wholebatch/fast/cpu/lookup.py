"""Embedding tables on a CPU whose gradient is added row by row.

torch builds a gradient of the whole table for each pass, nearly all zeros, and then adds it to `.grad`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch._patch import Swap

_SPARSE = 4  # A table must have this many times as many rows as a pass looks up.


def tables(model: nn.Module, replicated: Callable[[Tensor], bool]) -> list[nn.Embedding]:
    """The plain tables whose gradient no engine collects."""
    return [layer for layer in model.modules() if type(layer) is nn.Embedding and replicated(layer.weight)]


def swaps(tables: list[nn.Embedding]) -> list[Swap]:
    return [
        (layer, "forward", partial(_forward, layer))
        for layer in tables
        if layer.weight.is_cpu and layer.weight.requires_grad and "forward" not in vars(layer)
    ]


def _forward(layer: nn.Embedding, input: Tensor) -> Tensor:
    special = layer.sparse or layer.scale_grad_by_freq or layer.max_norm is not None or torch.compiler.is_compiling()
    if special or type(layer.weight) is not nn.Parameter or _SPARSE * input.numel() > len(layer.weight):
        return nn.Embedding.forward(layer, input)
    return _Lookup.apply(layer.weight, input, -1 if layer.padding_idx is None else layer.padding_idx)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding = weight, padding
        return F.embedding(ids, weight).detach()  # not a view, so that the model may edit it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weight, (ids,) = ctx.weight, ctx.saved_tensors
        # Autograd adds a sparse gradient into a dense one in place, so nobody sees it but a hook.
        watched = weight._backward_hooks or weight._post_accumulate_grad_hooks or torch.is_grad_enabled()
        sparse = not watched and weight.grad is not None and not weight.grad.is_sparse
        return torch.ops.aten.embedding_backward(grad, ids, len(weight), ctx.padding, False, sparse), None, None
