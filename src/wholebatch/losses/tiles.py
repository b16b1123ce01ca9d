"""Losses over a matrix of cosines, in no more memory than the vectors, their gradients and one tile of scores."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TILE_ELEMENTS = {"cpu": 1 << 22, "accelerator": 1 << 27}
_TINY = 1e-12  # The least length that `F.normalize` divides by.

Hidden = Callable[[slice], Tensor | None]
"""`hidden(tile)` marks the scores of those rows that do not count, if there are any."""

Rule = Callable[[slice, Tensor], tuple[Tensor, Tensor]]
"""`rule(tile, scores)`: the summed loss of some rows, and its gradient by their scores, which it may overwrite."""


def cross_entropy(targets: Tensor, mass: Tensor | None = None, hidden: Hidden | None = None) -> Rule:
    """Equals `-(mass * log_softmax(scores).gather(1, targets)).sum()`, for distinct targets of shape (rows, any).

    Without `mass`, each row has one target, of mass 1.
    """

    def rule(tile: slice, scores: Tensor) -> tuple[Tensor, Tensor]:
        if hidden and (mask := hidden(tile)) is not None:
            scores.masked_fill_(mask, -torch.inf)
        picked = torch.log_softmax(scores, 1, out=scores).gather(1, targets[tile])
        if mass is None:
            return -picked.sum(), scores.exp_().scatter_(1, targets[tile], picked.expm1())
        grad = scores.exp_().mul_(mass[tile].sum(1, keepdim=True))
        return -(mass[tile] * picked).sum(), grad.scatter_add_(1, targets[tile], -mass[tile].to(grad.dtype))

    return rule


def sigmoid(first: int, hidden: Hidden | None = None) -> Rule:
    """Equals `-logsigmoid(signs * scores).sum()`, where row i's sign is 1 in column `first + i` and -1 elsewhere."""

    def rule(tile: slice, scores: Tensor) -> tuple[Tensor, Tensor]:
        if hidden and (mask := hidden(tile)) is not None:
            scores.masked_fill_(mask, -torch.inf)
        scores.diagonal(first + tile.start).neg_()
        total = -F.logsigmoid(-scores).sum()
        scores.sigmoid_().diagonal(first + tile.start).neg_()
        return total, scores

    return rule


def cosine_loss(
    anchors: Tensor, options: Tensor, rule: Rule, scale: Tensor | float, bias: Tensor | float | None = None
) -> Tensor:
    """Equals the `rule` on `scale * normalize(anchors) @ normalize(options).T + bias`, in at least fp32.

    Each tile is differentiated at once, so nothing is computed twice. The result can be differentiated once.
    """
    dtype = torch.promote_types(wide(anchors[:0]).dtype, options.dtype)

    def number(x: Tensor | float) -> Tensor:
        return (
            x.to(anchors.device, dtype).reshape(()) if isinstance(x, Tensor) else anchors.new_full((), x, dtype=dtype)
        )

    inputs = [anchors.to(dtype), options.to(dtype), number(scale), *([] if bias is None else [number(bias)])]
    train = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    with torch.autocast(anchors.device.type, enabled=False):
        return _CosineLoss.apply(rule, train, *inputs)


def wide(tensor: Tensor) -> Tensor:
    """At least fp32: a scale of 20 or 100 magnifies the rounding of a half-precision cosine."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _CosineLoss(torch.autograd.Function):
    """Autograd would hold a normalised and a scaled copy of the vectors, and a gradient for each copy."""

    @staticmethod
    def forward(
        ctx: Any, rule: Rule, train: bool, anchors: Tensor, options: Tensor, scale: Tensor, *bias: Tensor
    ) -> Tensor:
        total, inverse = torch.zeros_like(scale), 1 / _lengths(options).T
        factors = scale * inverse
        if train:
            d_anchors, d_options, d_scale, *d_bias = ctx.grads = [
                *map(torch.zeros_like, (anchors, options, scale, *bias))
            ]
        for tile in _tiles(anchors, max(options.shape)):
            lengths = _lengths(anchors[tile])
            units = anchors[tile] / lengths
            scores = (units @ options.T).mul_(factors)
            loss, grad = rule(tile, scores.add_(*bias) if bias else scores)
            total += loss
            if train:
                if bias:
                    d_bias[0] += grad.sum()
                d_units = grad.mul_(inverse) @ options
                d_scale += (d_units * units).sum()
                d_anchors[tile] = _across(d_units * (scale / lengths), anchors[tile])
                d_options.addmm_(grad.T, scale * units)
        for tile in _tiles(options, options.shape[1]) if train else ():
            d_options[tile] = _across(d_options[tile], options[tile])
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # Autograd copies a gradient that something else still holds.
        return None, None, *(grad.mul_(grad_output) for grad in grads)


def _tiles(rows: Tensor, width: int) -> list[slice]:
    """Ranges of `rows` whose scores against `width` columns are few enough to hold."""
    size = max(1, TILE_ELEMENTS["cpu" if rows.is_cpu else "accelerator"] // max(1, width))
    return [slice(start, min(start + size, len(rows))) for start in range(0, len(rows), size)]


def _lengths(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp_min(_TINY)


def _across(grads: Tensor, vectors: Tensor) -> Tensor:
    """Each gradient without its part along its vector, whose length does not count."""
    lengths = _lengths(vectors)
    units = vectors / lengths * (lengths > _TINY)
    return grads - units * (units * grads).sum(1, keepdim=True)
