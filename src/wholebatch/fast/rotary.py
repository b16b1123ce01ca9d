"""Rotary position embeddings without the negated and concatenated copies of queries and keys."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.fast.fusion import Fused
from wholebatch.fast.patch import Rewrite

_NAME = "apply_rotary_pos_emb"


def rewrite(model: nn.Module) -> Rewrite:
    """Of the rotation in each source file of `model` where it is shown to be Llama's."""
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    found = ((file, getattr(file, "__dict__", {}).get(_NAME)) for file in files)
    return Rewrite([(file, _NAME, _apply) for file, own in found if own and _is_usual(own)])


def _is_usual(own: Callable[..., Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 2, 3, 5, 8, generator=generator, dtype=torch.float32, device="cpu")
    cos, sin = torch.randn(2, 2, 5, 8, generator=generator, dtype=torch.float32, device="cpu")
    try:
        pairs = zip(own(query, key, cos, sin), _apply(query, key, cos, sin), strict=True)
        return all(torch.allclose(theirs, ours, 1e-5, 1e-6) for theirs, ours in pairs)
    except Exception:  # It takes other arguments or other shapes.
        return False


def _apply(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs or not all(type(arg) is Tensor and arg.dtype != torch.float64 for arg in args):
        return NotImplemented
    query, key, cos, sin = args
    shaped = query.ndim == key.ndim == 4 and cos.ndim == 3 and cos.shape == sin.shape and cos.shape[2] % 2 == 0
    shaped = shaped and all(x.shape[2:] == cos.shape[1:] and len(cos) in (1, len(x)) for x in (query, key))
    # Models differ in the type that they return for mixed arguments, which only autocast makes up for.
    alike = len({arg.dtype for arg in args}) == 1 or torch.is_autocast_enabled(query.device.type)
    if not (shaped and alike) or cos.requires_grad or sin.requires_grad:
        return NotImplemented
    cos, sin = (angles.expand(len(query), -1, -1).flatten(0, 1)[:, None] for angles in (cos, sin))
    return tuple(_Rotation.apply(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (query, key))


def _turned(x: Tensor, cos: Tensor, sin: Tensor, back: bool) -> Tensor:
    """`x * cos + cat([-second, first]) * sin` for the two halves of `x`, or with `back` that map's transpose."""
    halves, sines = x.unflatten(-1, (2, -1)), sin.unflatten(-1, (2, -1))
    signed = sines * (2 * torch.arange(2, device=x.device) - 1)[:, None]
    crossed = (halves * signed).flip(-2) if back else halves.flip(-2) * signed
    return (x * cos + crossed.flatten(-2)).to(x.dtype)


def _turned_by_halves(x: Tensor, cos: Tensor, sin: Tensor, back: bool) -> Tensor:
    half, turned, sign = x.shape[-1] // 2, x * cos, 1 if back else -1
    into_first, into_second = sin.chunk(2, -1)[:: -1 if back else 1]
    turned[..., :half].addcmul_(x[..., half:], into_first, value=sign)
    turned[..., half:].addcmul_(x[..., :half], into_second, value=-sign)
    return turned.to(x.dtype)


_turn = Fused("the rotary embedding", _turned, _turned_by_halves)


class _Rotation(torch.autograd.Function):
    """Of states of shape (rows, tokens, heads, size), by angles of shape (rows × tokens, 1, size)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x.flatten(0, 1), cos, sin, False).view(x.shape).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _turn(grad_output.flatten(0, 1), *ctx.saved_tensors, True).view(grad_output.shape), None, None
