"""Rotary position embeddings without the negated and concatenated copies of queries and keys."""

import sys
from typing import Any

import torch
from torch import Tensor

from wholebatch.fast.fusion import Fused
from wholebatch.fast.layers import Rewrite
from wholebatch.fast.passes import On
from wholebatch.fast.trial import Trial

_NAME = "apply_rotary_pos_emb"


def verify(trial: Trial, on: On) -> Rewrite:
    """Takes the rotation in each of the model's source files where it is shown to be Llama's."""
    files = dict.fromkeys(sys.modules.get(type(module).__module__) for module in trial.model.modules())
    return Rewrite([(file, _NAME, _apply) for file in files if _NAME in getattr(file, "__dict__", ())]).verified(trial)


def _apply(file: Any, *args: Any, **kwargs: Any) -> Any:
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
