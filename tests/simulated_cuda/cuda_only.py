"""The kernels that only CUDA has, or that take more there, with its checks."""

from itertools import pairwise

import torch

from simulated_cuda import counts
from simulated_cuda.kernels import Kernel, register

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)


def _rows(query, key, value, bounds, key_bounds, rate, causal, seed, scale, left, right):
    """For each row: its places, its states by query head, its attention weights, and dropout's factors for those.

    With fewer queries than keys, the last query is aligned with the last key.
    """
    generator, group = torch.Generator().manual_seed(seed), query.shape[1] // key.shape[1]
    left, right = (torch.inf if side is None or side < 0 else side for side in (left, 0 if causal else right))
    for queries, keys in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        queries, keys = slice(*queries), slice(*keys)
        q = query[queries].float().transpose(0, 1)
        k, v = (x[keys].float().transpose(0, 1).repeat_interleave(group, 0) for x in (key, value))
        behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        weights = (q @ k.mT * scale).masked_fill((behind > left) | (-behind > right), -torch.inf).softmax(-1)
        factors = (torch.rand(weights.shape, generator=generator) >= rate) / (1 - rate) if rate else 1
        yield queries, keys, (q, k, v), weights, factors


def _options(query, scale=None, window_size_left=None, window_size_right=None):
    return query.shape[-1] ** -0.5 if scale is None else scale, window_size_left, window_size_right


def _flash(query, key, value, bounds, key_bounds, longest, key_longest, rate, causal, _, **options):
    size = query.shape[-1]
    if not (query.dtype == key.dtype == value.dtype and query.dtype in _HALF):
        raise RuntimeError("FlashAttention takes only fp16 and bf16")
    if size % 8 or size > 256 or key.shape != value.shape or query.shape[1] % key.shape[1]:
        raise RuntimeError("FlashAttention does not take heads of these numbers or sizes")
    if {bounds.dtype, key_bounds.dtype} != {torch.int32} or any(x.stride(-1) != 1 for x in (query, key, value)):
        raise RuntimeError("FlashAttention needs int32 bounds, and a last stride of 1")
    output, state = torch.empty_like(query), query.new_zeros(2, dtype=torch.int64)
    if not query.is_meta:
        for states, ends, most in ((query, bounds, longest), (key, key_bounds, key_longest)):
            if ends[-1] != len(states) or ends.diff().max() > most:  # A GPU would give garbage, and no error.
                raise RuntimeError("FlashAttention's bounds do not fit its states")
        seed = int(state.random_(2**31)[0]) if rate else 0
        rows = _rows(query, key, value, bounds, key_bounds, rate, causal, seed, *_options(query, **options))
        for queries, _, (_, _, v), weights, factors in rows:
            output[queries] = (weights * factors @ v).transpose(0, 1)
    sums = query.new_zeros(query.shape[1], len(query), dtype=torch.float32)
    return output, sums, state, query.new_zeros(0), query.new_zeros(0)


def _flash_backward(grad, query, key, value, _, __, bounds, key_bounds, *rest, **options):
    (_, _, rate, causal, state, _), (scale, *window) = rest, _options(query, **options)
    d_query, d_key, d_value = map(torch.zeros_like, (query, key, value))
    if not query.is_meta:
        rows = _rows(query, key, value, bounds, key_bounds, rate, causal, int(state[0]), scale, *window)
        for queries, keys, (q, k, v), weights, factors in rows:
            d_output = grad[queries].float().transpose(0, 1)
            d_weights = d_output @ v.mT * factors
            d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True)) * scale
            d_query[queries] = (d_scores @ k).transpose(0, 1)
            for total, by_head in ((d_key, d_scores.mT @ q), (d_value, (weights * factors).mT @ d_output)):
                total[keys] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return d_query, d_key, d_value


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """`scaled_dot_product_attention`, as one kernel that keeps no weights wherever the CPU's can stand in."""
    if query.dtype in _HALF and torch.backends.cuda.cudnn_sdp_enabled():
        counts.cudnn_plans[query.shape, key.shape, attn_mask is not None, query.requires_grad] += 1
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    states = query, key, value
    learnt_mask = attn_mask is not None and attn_mask.requires_grad
    if (dropout_p and not counts.dry) or learnt_mask or query.ndim != 4 or query.shape[-1] != value.shape[-1]:
        unfused = aten._scaled_dot_product_attention_math
        return unfused(*states, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(*states, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _rms_norm(x, shape, weight, eps):
    inverse = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x.float() * inverse * (1 if weight is None else weight.float())).to(x.dtype), inverse


def _rms_norm_backward(grad, x, shape, inverse, weight, wanted):
    unit, d_unit = x.float() * inverse, grad.float() * (1 if weight is None else weight.float())
    d_x = (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)) * inverse
    return d_x.to(x.dtype), (grad.float() * unit).flatten(0, -2).sum(0).to(weight.dtype) if wanted[1] else None


def _widening(op):
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _narrowing(op):
    return lambda grad, output, dim, dtype: op(grad, output, dim, grad.dtype).to(dtype)


def install():
    functions = {
        aten._flash_attention_forward: _flash,
        aten._flash_attention_backward: _flash_backward,
        aten._fused_rms_norm: _rms_norm,
        aten._fused_rms_norm_backward: _rms_norm_backward,
        aten.histc: lambda x, *limits: aten.histc(x.double(), *limits).to(x.dtype),
        **{op: _widening(op) for op in (aten._softmax, aten._log_softmax)},
        **{op: _narrowing(op) for op in (aten._softmax_backward_data, aten._log_softmax_backward_data)},
    }
    for op, function in functions.items():
        register(op.default, Kernel(op.default, function))
    register(aten.scaled_dot_product_attention.default, _attention, "AutogradCUDA")
    register(aten.record_stream.default, lambda *_: None)
