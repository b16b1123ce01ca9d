"""Cross-entropy over cosines, in no more memory than the vectors, their gradients and one tile of scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wholebatch.losses.tiles import tiles

_TINY = 1e-12  # The least length that `F.normalize` divides by.
Hidden = Callable[[slice], Tensor] | None


def cosine_picks(anchors: Tensor, options: Tensor, scale: float | Tensor, targets: Tensor, hidden: Hidden) -> Tensor:
    """Equals `cross_entropy(scale * normalize(anchors) @ normalize(options).T, targets, reduction="sum")`.

    `hidden(tile)` marks the options that those anchors may not pick. The result can be differentiated once.
    """
    dtype = torch.promote_types(torch.promote_types(anchors.dtype, options.dtype), torch.float32)
    factor = scale.to(anchors.device, dtype) if isinstance(scale, Tensor) else anchors.new_full((), scale, dtype=dtype)
    inputs = anchors.to(dtype), options.to(dtype), factor.reshape(())
    train = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    with torch.autocast(anchors.device.type, enabled=False):
        return _CosinePicks.apply(*inputs, targets, hidden, train)


class _CosinePicks(torch.autograd.Function):
    """Autograd would hold a normalised and a scaled copy of the vectors, and a gradient for each copy."""

    @staticmethod
    def forward(
        ctx: Any, anchors: Tensor, options: Tensor, scale: Tensor, targets: Tensor, hidden: Hidden, train: bool
    ) -> Tensor:
        total, inverse = torch.zeros_like(scale), 1 / _lengths(options).T
        factors = scale * inverse
        if train:
            to_anchors, to_options, to_scale = ctx.grads = [torch.zeros_like(x) for x in (anchors, options, scale)]
        for tile in tiles(anchors, max(options.shape)):
            lengths, wanted = _lengths(anchors[tile]), targets[tile, None]
            units = anchors[tile] / lengths
            scores = (units @ options.T).mul_(factors)
            if hidden:
                scores.masked_fill_(hidden(tile), -torch.inf)
            torch.log_softmax(scores, 1, out=scores)
            total -= (picked := scores.gather(1, wanted)).sum()
            if train:
                slopes = scores.exp_().scatter_(1, wanted, picked.expm1()).mul_(inverse)
                pulls = slopes @ options
                to_scale += (pulls * units).sum()
                to_anchors[tile] = _across(pulls * (scale / lengths), anchors[tile])
                to_options.addmm_(slopes.T, scale * units)
        for tile in tiles(options, options.shape[1]) if train else ():
            to_options[tile] = _across(to_options[tile], options[tile])
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # Autograd copies a gradient that something else still holds.
        return *(grad.mul_(upstream) for grad in grads), None, None, None


def _lengths(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp_min(_TINY)


def _across(grads: Tensor, vectors: Tensor) -> Tensor:
    """Each gradient without its part along its vector, whose length does not count."""
    lengths = _lengths(vectors)
    units = vectors / lengths * (lengths > _TINY)
    return grads - units * (units * grads).sum(1, keepdim=True)
