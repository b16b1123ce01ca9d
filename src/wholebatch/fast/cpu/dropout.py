"""Dropout on a CPU with the same distribution as torch's, from an eighth of the random bits.

torch draws a double for each element, on one thread, which can take a quarter of a step. On a GPU it is fused into
other kernels, and is left alone.
"""

import math
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wholebatch import module_tree
from wholebatch.swaps import Swap

_SMALLEST = 1 << 15  # Elements. Below this, torch's one call is faster than several.


def keep_mask(shape: torch.Size, rate: float) -> Tensor:
    """Independent bytes that are 0 with probability `rate`, and otherwise 1.

    One random byte each gives the rate in 256ths. The rest of it is a second, sparse round of independent drops,
    drawn as the geometric gaps between them.
    """
    size, coarse = shape.numel(), math.floor(rate * 256)
    keep = torch.empty((size + 7) // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)[:size]
    torch.ge(keep, coarse, out=keep)
    rest, place = (rate * 256 - coarse) / (256 - coarse), -1.0
    while rest > 0 and place < size:
        places = torch.empty(math.ceil(size * rest * 1.1) + 16, dtype=torch.float64).geometric_(rest).cumsum(0) + place
        keep[places[places < size].long()] = 0
        place = places[-1].item()
    return keep.view(torch.int8).view(shape)  # Signed bytes turn into floats faster.


class _Masked(torch.autograd.Function):
    """`x * keep * scale`, saving a byte for each element."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        result = keep.to(x.dtype)
        return torch.addcmul(x.new_zeros(()), result, x, value=scale, out=result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Masked.apply(grad, *ctx.saved_tensors, ctx.scale), None, None


class _MaskedProduct(torch.autograd.Function):
    """`(weights * keep) @ values`, without saving the product, which is the largest tensor of a layer."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, keep: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(weights, keep, values)
        return keep.to(weights.dtype).mul_(weights) @ values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        weights, keep, values = ctx.saved_tensors
        factor = keep.to(weights.dtype)
        by_weights = (grad @ values.mT).mul_(factor)
        dropped = factor * weights if torch.is_grad_enabled() else factor.mul_(weights)
        return by_weights, None, dropped.mT @ grad


def _suits(x: Tensor, size: int, rate: float) -> bool:
    plain = type(x) is Tensor and x.is_cpu and x.layout == torch.strided and not x.is_nested
    return not torch.compiler.is_compiling() and plain and size >= _SMALLEST and 0 < rate < 1


def _dropout(module: nn.Dropout, input: Tensor) -> Tensor:
    if not module.training or module.inplace or not _suits(input, input.numel(), module.p):
        return nn.Dropout.forward(module, input)
    return _Masked.apply(input, keep_mask(input.shape, module.p), 1 / (1 - module.p))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **others: Any,
) -> Tensor:
    """Equals `F.scaled_dot_product_attention` in distribution."""
    ordinary = not others and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    ordinary &= attn_mask is None or (attn_mask.dtype == torch.bool and not is_causal)
    if not (ordinary and _suits(query, query.shape[:-1].numel() * key.shape[-2], dropout_p)):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **others)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    dtype = query.dtype if query.dtype == torch.float64 else dtype
    with torch.autocast("cpu", enabled=False):
        query, key, value = (x.to(torch.promote_types(dtype, torch.float32)) for x in (query, key, value))
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        factor: Tensor | float = 1 / (1 - dropout_p)
        if attn_mask is not None:
            scores.add_(scores.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, torch.finfo(scores.dtype).min))
            factor = attn_mask.any(-1, keepdim=True).to(scores.dtype) * factor  # A query that sees nothing gives 0.
        weights = scores.softmax(-1)
        return (_MaskedProduct.apply(weights, keep_mask(weights.shape, dropout_p), value) * factor).to(dtype)


class _Attention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (attention if func is F.scaled_dot_product_attention else func)(*args, **kwargs or {})


def _transformers_attention(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("dropout") or torch.compiler.is_compiling():
        return own(*args, **kwargs)
    with _Attention():
        return own(*args, **kwargs)


def swaps(model: nn.Module) -> list[Swap]:
    """Covers `nn.Dropout` layers and the attention of transformers models.

    They must surround a forward pass and its backward pass together, since a checkpointed layer draws again there.
    """
    layers = [
        layer for layer in module_tree.modules(model) if type(layer) is nn.Dropout and "forward" not in vars(layer)
    ]
    changes: list[Swap] = [(layer, "forward", partial(_dropout, layer)) for layer in layers]
    if registry := getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", None):
        own = registry["sdpa"]
        changes.append((registry._local_mapping, "sdpa", wraps(own)(partial(_transformers_attention, own))))
    return changes
