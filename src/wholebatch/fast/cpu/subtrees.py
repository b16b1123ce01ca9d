"""Causal attention for a tree of long rows on a CPU, without masks and without copies of keys.

In depth-first order the descendants of a run of tokens are consecutive. So attention is a few calls of torch's kernel
on slices, whose results are weighted by their log-sum-exps. Given the sum, each call's backward stands alone.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch.batching.tree import Branch


class Call(NamedTuple):
    queries: slice
    keys: slice
    causal: bool


def calls(branches: Sequence[Branch]) -> list[Call]:
    """Each branch with itself, and then each run of ancestors with all its descendants in later branches."""
    past = branches[0].start
    own, shared, at = [], [], 0
    path = [(0, past, 0, 0)]  # Runs of the present path: from and to which depth, their first key, and first query.
    for start, stop in [*branches, Branch(0, 0)]:
        while path and path[-1][1] > start:
            low, high, key, query = path.pop()
            if query < at:
                shared.append(Call(slice(query, at), slice(key + max(0, start - low), key + high - low), False))
            if low < start:
                path.append((low, start, key, query))
        if start < stop:
            end = at + stop - start
            own.append(Call(slice(at, end), slice(past + at, past + end), True))
            path.append((start, stop, past + at, at := end))
    return own + shared


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, calls: Sequence[Call]) -> Tensor:
    """Takes and returns (tokens, heads, size)."""
    return _Tree.apply(query, key, value, scale, calls)


def _part(states: Tensor, tokens: slice) -> Tensor:
    return states[None, tokens].transpose(1, 2)


class _Tree(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, calls: Sequence[Call]) -> Tensor:
        output = query.new_empty(query.shape, dtype=torch.promote_types(query.dtype, torch.float32))
        sums = output.new_empty(query.shape[:2])
        for queries, keys, causal in calls:
            part, part_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                _part(query, queries), _part(key, keys), _part(value, keys), 0.0, causal, scale=scale
            )
            so_far, its_sums = _part(output, queries), _part(sums, queries)
            if causal:
                so_far.copy_(part)
                its_sums.copy_(part_sums)
            else:
                so_far.lerp_(part.to(output.dtype), (part_sums - its_sums).sigmoid()[..., None])
                its_sums.copy_(its_sums.logaddexp(part_sums))
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, sums)
        ctx.scale, ctx.calls = scale, calls
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, sums = ctx.saved_tensors
        grads, grad_output = (
            [x.new_zeros(x.shape, dtype=sums.dtype) for x in (query, key, value)],
            grad_output.contiguous(),
        )
        for queries, keys, causal in ctx.calls:
            places = (queries, queries, keys, keys, queries, queries)
            inputs = map(_part, (grad_output, query, key, value, output, sums), places)
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, 0.0, causal, scale=ctx.scale
            )
            for grad, tokens, part in zip(grads, (queries, keys, keys), parts, strict=True):
                _part(grad, tokens).add_(part)
        return *(grad.to(query.dtype) for grad in grads), None, None
