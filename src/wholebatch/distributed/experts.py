"""Autocast for the grouped products of transformers' experts. torch has none, so trained ones would run in fp32."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch.swaps import swapped

_ALIGNMENT = 16  # Bytes, of each row that a grouped product reads.


def autocast_experts() -> AbstractContextManager[None]:
    """Inside, the experts of every transformers model obey autocast, as linear layers do."""
    moe: Any = sys.modules.get("transformers.integrations.moe")
    if moe is None:
        return nullcontext()
    return swapped([(moe, "_grouped_linear", partial(_linear, moe._grouped_linear, moe._can_use_grouped_mm))])


def _linear(
    plain: Callable[..., Tensor],
    has_kernel: Callable[..., bool],
    input: Tensor,
    weight: Tensor,
    offs: Tensor,
    bias: Tensor | None = None,
    is_transposed: bool = False,
) -> Tensor:
    kind = input.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    if any(size * dtype.itemsize % _ALIGNMENT for size in weight.shape[1:]):
        dtype = weight.dtype
    if not has_kernel(input, weight, offs):
        return plain(input, weight.to(dtype), offs, bias=bias, is_transposed=is_transposed)
    output = _Grouped.apply(input.to(dtype), weight, offs, is_transposed)
    return output if bias is None else output.add_(bias)


class _Grouped(torch.autograd.Function):
    """`F.linear(rows, weight[group].to(x.dtype))` for each group of the rows of `x`, which end at `ends`.

    It keeps the parameter for backward. A cast would be another copy of all experts in every graph, and a transposed
    view would hold on to what ZeRO 3 has gathered.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        ctx.transposed, cast = transposed, weight.to(x.dtype)
        return F.grouped_mm(x, cast if transposed else cast.mT, offs=ends).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        x, weight, ends = ctx.saved_tensors
        grad_output, d_x, d_weight = grad_output.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            cast = weight.to(x.dtype)
            d_x = F.grouped_mm(grad_output, cast.mT if ctx.transposed else cast, offs=ends)
        if ctx.needs_input_grad[1]:
            d_weight = (
                F.grouped_mm(x.T, grad_output, offs=ends)
                if ctx.transposed
                else F.grouped_mm(grad_output.T, x, offs=ends)
            )
        return d_x, d_weight, None, None
