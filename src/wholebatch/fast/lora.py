"""PEFT's LoRA layers with the adapter added inside the matrix products, which saves four passes over memory."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.fast.patch import Rewrite, is_hooked
from wholebatch.fast.precision import compute_dtype
from wholebatch.fast.products import linear
from wholebatch.parallel.quantised import Code, QuantisedLinear


def rewrite(model: nn.Module) -> Rewrite:
    """Of the LoRA layers that sit on a linear layer, plain or quantised."""
    plain, packed = (sys.modules.get(f"peft.tuners.lora.{name}") for name in ("layer", "bnb"))
    kinds = (getattr(plain, "Linear", None), getattr(packed, "Linear4bit", None))
    return Rewrite([(layer, "forward", partial(_forward, layer)) for layer in model.modules() if type(layer) in kinds])


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    names = layer.active_adapters
    ordinary = len(names) == 1 and names[0] in layer.lora_A and names[0] not in layer.lora_variant
    if not ordinary or args or kwargs or layer.disable_adapters or layer.merged:
        return NotImplemented
    name = names[0]
    base, down, up, dropout = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    # A layer that is sharded by itself has hooks, and its weight is whole only inside its own call.
    if not all(map(_is_bare, (base, down, up))) or up.bias is not None or is_hooked(dropout):
        return NotImplemented
    code = Code.of(base)
    dtype = compute_dtype(x if code else base.weight)
    # fp32 adapters beside fp16 weights keep gradients that would be too small for fp16.
    alike = dtype == torch.bfloat16 or all(compute_dtype(part.weight) == dtype for part in (down, up))
    if not alike or any(part is not None and part.requires_grad for part in (base.weight, base.bias)):
        return NotImplemented
    dropped = dropout(x.to(dtype)) if dropout.training and not isinstance(dropout, nn.Identity) else None
    return _Adapted.apply(
        x.to(dtype), dropped, base.weight, base.bias, down.weight, up.weight, layer.scaling[name], code
    )


def _is_bare(module: nn.Module) -> bool:
    """Whether calling `module` is nothing but `F.linear` with its dense weight, so that nobody misses the call."""
    four_bits = getattr(sys.modules.get("bitsandbytes.nn"), "Linear4bit", None)
    return type(module) in (nn.Linear, QuantisedLinear, four_bits) and not is_hooked(module)


def _dense(weight: Tensor, code: Code | None, dtype: torch.dtype) -> Tensor:
    return (code.decode(weight) if code else weight).to(dtype)


class _Adapted(torch.autograd.Function):
    """`F.linear(x, weight, bias) + scale * dropped @ down.T @ up.T` in the type of `x`. `dropped` defaults to `x`."""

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
        code: Code | None,
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        source = rows if dropped is None else dropped.reshape(rows.shape)
        low = source @ down.to(x.dtype).T
        output = linear(rows, _dense(weight, code, x.dtype), None if bias is None else bias.to(x.dtype))
        output.addmm_(low, up.to(x.dtype).T, alpha=scale)
        ctx.save_for_backward(source, low, weight, down, up)
        ctx.scale, ctx.code, ctx.shape, ctx.dropped = scale, code, x.shape, dropped is not None
        return output.view(*x.shape[:-1], len(up)).detach()  # not a view, so that the model may edit it in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        source, low, weight, down, up = ctx.saved_tensors
        needs_x, needs_dropped, _, _, needs_down, needs_up, *_ = ctx.needs_input_grad
        with torch.autocast(slope.device.type, enabled=False):
            slope, down, up = slope.reshape(-1, len(up)), down.to(low.dtype), up.to(low.dtype)
            d_low = torch.addmm(low, slope, up, beta=0, alpha=ctx.scale)
            d_x = linear(slope, _dense(weight, ctx.code, low.dtype).T) if needs_x else None
            if d_x is not None and not ctx.dropped:
                d_x.addmm_(d_low, down)
            return (
                None if d_x is None else d_x.view(ctx.shape),
                (d_low @ down).view(ctx.shape) if needs_dropped else None,
                None,
                None,
                d_low.T @ source if needs_down else None,
                torch.addmm(up, slope.T, low, beta=0, alpha=ctx.scale) if needs_up else None,
                None,
                None,
            )
