"""Rotary position embeddings without the negated and concatenated copies of queries and keys."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.fast.patch import Swap

_NAME = "apply_rotary_pos_emb"


def swaps(model: nn.Module) -> list[Swap]:
    """What replaces the rotation in each source file of `model` where it is shown to be Llama's."""
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    found = ((file, getattr(file, "__dict__", {}).get(_NAME)) for file in files)
    return [(file, _NAME, partial(_apply, own)) for file, own in found if own and _is_usual(own)]


def _is_usual(own: Callable[..., Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 2, 3, 5, 8, generator=generator, dtype=torch.float32, device="cpu")
    cos, sin = torch.randn(2, 2, 5, 8, generator=generator, dtype=torch.float32, device="cpu")
    try:
        pairs = zip(own(query, key, cos, sin), _apply(own, query, key, cos, sin), strict=True)
        return all(torch.allclose(theirs, ours, 1e-5, 1e-6) for theirs, ours in pairs)
    except Exception:  # It takes other arguments or other shapes.
        return False


def _apply(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs and all(type(arg) is Tensor for arg in args) and not torch.compiler.is_compiling():
        query, key, cos, sin = args
        shaped = query.ndim == key.ndim == 4 and cos.ndim == 3 and cos.shape == sin.shape and cos.shape[2] % 2 == 0
        shaped = shaped and all(x.shape[2:] == cos.shape[1:] and len(cos) in (1, len(x)) for x in (query, key))
        # Models differ in the type that they return for mixed arguments.
        alike = query.dtype == key.dtype == cos.dtype == sin.dtype != torch.float64
        if shaped and alike and not (cos.requires_grad or sin.requires_grad):
            return tuple(_Rotation.apply(x, cos[:, None], sin[:, None]) for x in (query, key))
    return own(*args, **kwargs)


class _Rotation(torch.autograd.Function):
    """`x * cos + cat([-second, first]) * sin`, for the two halves of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _turn(x, cos, first, second, -1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _turn(slope, cos, second, first, 1), None, None


def _turn(x: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor, sign: int) -> Tensor:
    half, turned = x.shape[-1] // 2, x * cos
    turned[..., :half].addcmul_(x[..., half:], into_first, value=sign)
    turned[..., half:].addcmul_(x[..., :half], into_second, value=-sign)
    return turned
