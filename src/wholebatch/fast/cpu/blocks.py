"""Causal attention for short rows on a CPU, as plain matrix products on blocks of queries.

It skips the blocks that are masked or are padding, and saves the weights that torch's kernel would compute again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

LONGEST = 1024  # Memory per token grows with the row, and torch's kernel catches up.
_BLOCK = 64


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, lengths: Sequence[int]) -> Tensor:
    """Takes and returns (rows, tokens, heads, size), with the longest row first.

    The queries are those of the last columns. The result is right only up to each row's length.
    """
    rows, width, heads = key.shape[:3]
    start = width - query.shape[1]
    # Queries that share a head of keys are stacked, which makes the products taller.
    query = query.unflatten(2, (heads, -1))
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    blocks = [
        (slice(heads * sum(length > start + first for length in lengths)), slice(first, first + _BLOCK))
        for first in range(0, width - start, _BLOCK)
    ]
    return _Causal.apply(query, key, value, scale, blocks).unflatten(0, (rows, heads)).transpose(1, 2).flatten(2, 3)


class _Causal(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, blocks: list[tuple[slice, slice]]
    ) -> Tensor:
        later = query.new_full((_BLOCK, _BLOCK), -torch.inf).triu_(1)[:, None]
        output, saved, start = torch.zeros_like(query), [], key.shape[1] - query.shape[1]
        for heads, tokens in blocks:
            block, seen = query[heads, tokens], (heads, slice(start + tokens.stop))
            count = block.shape[1]
            weights = torch.baddbmm(query.new_empty(()), block.flatten(1, 2), key[seen].mT, beta=0, alpha=scale)
            weights.unflatten(1, (count, -1))[..., -count:].add_(later[:count, :, :count])
            saved.append(torch.softmax(weights, -1, out=weights))
            output[heads, tokens] = torch.bmm(weights, value[seen]).view(block.shape)
        ctx.save_for_backward(query, key, value, *saved)
        ctx.scale, ctx.blocks = scale, blocks
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *saved = ctx.saved_tensors
        d_query, d_key, d_value = map(torch.zeros_like, (query, key, value))
        with torch.autocast("cpu", enabled=False):
            for (heads, tokens), weights in zip(ctx.blocks, saved, strict=True):
                block, part = query[heads, tokens], grad_output[heads, tokens].flatten(1, 2)
                seen = heads, slice(weights.shape[-1])
                d_value[seen].add_(torch.bmm(weights.mT, part))
                d_scores = torch.bmm(part, value[seen].mT).mul_(weights)
                d_scores.addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)
                d_key[seen].add_(torch.bmm(d_scores.mT, block.flatten(1, 2)), alpha=ctx.scale)
                d_query[heads, tokens].add_(torch.bmm(d_scores, key[seen]).view(block.shape), alpha=ctx.scale)
        return d_query, d_key, d_value, None, None
