"""PEFT's LoRA layers with the adapter added inside the matrix products, which saves four passes over memory."""

import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch.fast.patch import Swap
from wholebatch.fast.precision import compute_dtype


def layers(model: nn.Module) -> list[nn.Module]:
    """The LoRA layers of `model` that sit on an `nn.Linear`."""
    peft = sys.modules.get("peft.tuners.lora.layer")
    return [m for m in model.modules() if peft and type(m) is peft.Linear and type(m.base_layer) is nn.Linear]


def swaps(layers: list[nn.Module]) -> list[Swap]:
    """What makes `layers` run fused. Each call that the fused form does not equal still goes to PEFT."""
    return [(layer, "forward", partial(_forward, layer)) for layer in layers if "forward" not in vars(layer)]


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = layer.active_adapters
    ordinary = len(names) == 1 and names[0] in layer.lora_A and names[0] not in layer.lora_variant
    if ordinary and not (args or kwargs or layer.disable_adapters or layer.merged):
        name = names[0]
        base, down, up, dropout = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        frozen = not any(parameter.requires_grad for parameter in base.parameters())
        dtype = compute_dtype(base.weight)
        if (
            frozen
            and up.bias is None
            and all(_bare(part) and compute_dtype(part.weight) == dtype for part in (base, down, up))
        ):
            dropped = dropout(x.to(down.weight.dtype)) if dropout.training and getattr(dropout, "p", 0) else None
            return _Fused.apply(x, dropped, base.weight, base.bias, down.weight, up.weight, layer.scaling[name])
    return type(layer).forward(layer, x, *args, **kwargs)


def _bare(module: nn.Module) -> bool:
    """Whether calling `module` is nothing but `F.linear`, so that nobody misses the call."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return type(module) is nn.Linear and not hooks and "forward" not in vars(module)


class _Fused(torch.autograd.Function):
    """`F.linear(x, weight, bias) + scale * dropped @ down.T @ up.T`, where `dropped` defaults to `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        dtype = compute_dtype(weight)
        x = x.to(dtype)
        source = (x if dropped is None else dropped.to(dtype)).reshape(-1, x.shape[-1])
        low = source @ down.to(dtype).T * scale
        output = F.linear(x.contiguous(), weight, bias)
        output.view(-1, len(weight)).addmm_(low, up.to(dtype).T)
        ctx.save_for_backward(source, low, weight, down, up)
        ctx.scale, ctx.shape, ctx.dropped = scale, x.shape, dropped is not None
        return output.detach()  # not a view, so that the model may edit it in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        source, low, weight, down, up = ctx.saved_tensors
        needs_x, needs_dropped, _, _, needs_down, needs_up, _ = ctx.needs_input_grad
        with torch.autocast(slope.device.type, enabled=False):
            slope, down = slope.reshape(-1, len(weight)), down.to(low.dtype)
            d_low = slope @ up.to(low.dtype) * ctx.scale
            d_x = slope @ weight.to(low.dtype) if needs_x else None
            if d_x is not None and not ctx.dropped:
                d_x.addmm_(d_low, down)
            return (
                None if d_x is None else d_x.view(ctx.shape),
                (d_low @ down).view(ctx.shape) if needs_dropped else None,
                None,
                None,
                d_low.T @ source if needs_down else None,
                (low.T @ slope).T.contiguous() if needs_up else None,
                None,
            )
