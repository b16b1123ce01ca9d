"""Causal attention for a tree of long rows on a CPU, without masks and without copies of keys.

In depth-first order the descendants of a run of tokens are consecutive. So attention is a sum over tiles of queries and
keys, whose results are weighted by their log-sum-exps. Given that sum, each tile's backward stands alone.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch.batching.tree import Branch
from wholebatch.fast.cpu.products import is_faster, linear

_STRETCH, _QUERIES, _KEYS = 256, 1024, 512  # A tile's scores for one head of keys stay in the cache.
_LEAST = 2**14  # Of queries times keys, below which a loop over the heads costs more than faster products save.


class Call(NamedTuple):
    queries: slice
    keys: slice
    causal: bool


def calls(branches: Sequence[Branch]) -> list[Call]:
    """Each stretch of a branch with itself, and then each run of ancestors with all its descendants."""
    past = branches[0].start
    own, shared, at = [], [], 0
    path = [(0, past, 0, 0)]  # Runs of the present path: from and to which depth, their first key, and first query.
    stretches = (Branch(x.start, x.stop) for branch in branches for x in _split(slice(*branch), _STRETCH))
    for start, stop in [*stretches, Branch(0, 0)]:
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
    tiles = (product(_split(call.queries, _QUERIES), _split(call.keys, _KEYS)) for call in shared)
    return own + [Call(queries, keys, False) for queries, keys in chain(*tiles)]


def _split(whole: slice, most: int) -> list[slice]:
    return [slice(start, min(start + most, whole.stop)) for start in range(whole.start, whole.stop, most)]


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
            parts = _backward(list(inputs), causal, ctx.scale)
            for grad, tokens, part in zip(grads, (queries, keys, keys), parts, strict=True):
                _part(grad, tokens).add_(part)
        return *(grad.to(query.dtype) for grad in grads), None, None


def _by_head(key: Tensor, *states: Tensor) -> Iterator[list[Tensor]]:
    """For each head of keys, the `states` as matrices, with the queries of the heads that share it stacked."""
    heads = (x[0].unflatten(0, (key.shape[1], -1)).flatten(1, 2).contiguous() for x in states)
    return map(list, zip(*heads, strict=True))


def _backward(inputs: list[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
    """One tile's part of the gradients by its queries, keys and values. torch's kernel takes its products from MKL."""
    grad_output, query, key, value, output, sums = inputs
    if causal or query.shape[2] * key.shape[2] < _LEAST or query.dtype != torch.float32 or not is_faster():
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, 0.0, causal, scale=scale)
    grads, shifts = [], (-sums, -torch.linalg.vecdot(grad_output, output))
    for queries, keys, values, grad, by_sum, by_mean in _by_head(key, query * scale, key, value, grad_output, *shifts):
        weights = linear(keys, queries, by_sum).exp_()
        scores = linear(values, grad, by_mean).mul_(weights)
        grads.append((linear(keys.T, scores.T).T * scale, linear(scores, queries.T), linear(weights, grad.T)))
    return [torch.cat(heads).view(x.shape) for heads, x in zip(zip(*grads, strict=True), inputs[1:4], strict=True)]
