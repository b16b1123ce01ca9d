"""Sums over the rows of a score matrix that never exists whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TILE_ELEMENTS = {"cpu": 1 << 22, "accelerator": 1 << 27}


def tiles(rows: Tensor, width: int) -> list[slice]:
    """Ranges of `rows` whose scores against `width` columns are few enough to hold."""
    size = max(1, TILE_ELEMENTS["cpu" if rows.is_cpu else "accelerator"] // max(1, width))
    return [slice(start, min(start + size, len(rows))) for start in range(0, len(rows), size)]


def tiled_sum(function: Callable[..., Tensor], width: int, rows: Tensor, *shared: Tensor) -> Tensor:
    """Equals `function(slice(0, len(rows)), rows, *shared)`, where that is a sum over `rows`.

    `function(tile, rows[tile], *shared)` scores some rows against `width` columns. It runs without autocast, and
    each tile is differentiated at once, so that nothing is computed twice. Only the arguments get gradients.
    """
    ranges = tiles(rows, width)
    with torch.autocast(rows.device.type, enabled=False):
        if len(ranges) <= 1:
            return function(slice(0, len(rows)), rows, *shared)
        return _TiledSum.apply(function, ranges, torch.is_grad_enabled(), rows, *shared)


class _TiledSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], ranges: list[slice], train: bool, *inputs: Tensor) -> Tensor:
        grads = [torch.zeros_like(tensor) if train and tensor.requires_grad else None for tensor in inputs]
        rows, *shared = (tensor.detach() for tensor in inputs)
        for tensor, grad in zip(shared, grads[1:], strict=True):
            tensor.requires_grad_(grad is not None).grad = grad
        totals = []
        for tile in ranges:
            some = rows[tile]
            if grads[0] is not None:
                some.requires_grad_().grad = grads[0][tile]
            with torch.set_grad_enabled(train):
                total = function(tile, some, *shared)
            if total.requires_grad:
                total.backward()
            totals.append(total.detach())
        ctx.save_for_backward(*grads)
        return torch.stack(totals).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(None if grad is None else grad * upstream for grad in ctx.saved_tensors)


def wide(tensor: Tensor) -> Tensor:
    """At least fp32: a scale of 20 or 100 magnifies the rounding of a half-precision cosine."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
