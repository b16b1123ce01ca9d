"""RMS norms as one operation on a GPU in place of six, which also saves a third as much for backward."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch.fast.fusion import Fused
from wholebatch.fast.layers import Rewrite
from wholebatch.fast.passes import On
from wholebatch.fast.patch import Unsupported
from wholebatch.fast.trial import Trial


def verify(trial: Trial, on: On) -> Rewrite:
    """Takes each norm that is shown to be `x / rms(x) * (offset + weight)`."""
    if trial.context.device.type != "cuda":
        raise Unsupported("it is not on a GPU")
    found = ((module, _form(module)) for module in trial.model.modules() if type(module).__name__.endswith("RMSNorm"))
    return Rewrite([(module, "forward", partial(_forward, *form)) for module, form in found if form]).verified(trial)


def _form(module: nn.Module) -> tuple[float, int] | None:
    """Its epsilon and offset. The copy has a random weight, since the real one may be all ones, or sharded."""
    weight, eps = module._parameters.get("weight"), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    alone = len([*module.parameters(), *module.buffers()]) == 1
    if not (alone and isinstance(weight, Tensor) and weight.ndim == 1 and len(weight) and isinstance(eps, float)):
        return None
    values = torch.randn(4, len(weight), generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    # The small row shows where epsilon goes, and the large one any clamping.
    x = (values[1:] * values.new_tensor([[eps**0.5], [1], [1e4]]))[None]
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    copy._parameters = {"weight": nn.Parameter(values[0], requires_grad=False)}
    with torch.autocast("cpu", enabled=False):
        try:
            own = type(module).forward(copy, x)
        except Exception:  # It takes other arguments or other shapes.
            return None
        for offset in (0, 1):
            fused = _normed(x, values[0], eps, offset)
            if isinstance(own, Tensor) and own.shape == x.shape and torch.allclose(fused, own.float(), 1e-5, 1e-6):
                return eps, offset
    return None


def _forward(eps: float, offset: int, module: Any, *args: Any, **kwargs: Any) -> Any:
    x, weight = args[0] if len(args) == 1 and not kwargs else None, module.weight
    if type(x) is not Tensor or x.device != weight.device or x.shape[-1:] != weight.shape or x.dtype == torch.float64:
        return NotImplemented
    # Models differ in the type that they return for mixed arguments, which only autocast makes up for.
    if not x.is_cuda or (x.dtype != weight.dtype and not torch.is_autocast_enabled("cuda")):
        return NotImplemented
    if offset or x.dtype != weight.dtype:
        return _Compiled.apply(x, weight, eps, offset)
    with torch.autocast("cuda", enabled=False):
        return F.rms_norm(x, weight.shape, weight, eps)


def _normed(x: Tensor, weight: Tensor, eps: float, offset: int) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.float() + offset)).to(x.dtype)


def _normed_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: int, trained: bool) -> Any:
    wide, d_unit = x.float(), grad * (weight.float() + offset)
    # Neither mean needs the other, so one reading of the row gives both.
    inverse, along = (wide.square().mean(-1, keepdim=True) + eps).rsqrt(), (d_unit * wide).mean(-1, keepdim=True)
    d_x = (d_unit - wide * (along * inverse.square())) * inverse
    return d_x.to(x.dtype), (grad * wide * inverse).sum(0) if trained else None


_norm, _gradients = Fused("the RMS norm", _normed), Fused("the RMS norm's gradient", _normed_backward)


class _Compiled(torch.autograd.Function):
    """For what torch's kernel does not take: a weight of another type, or an offset that half precision would round."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.form = eps, offset
        return _norm(x.reshape(-1, len(weight)), weight, eps, offset).view(x.shape).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = (tensor.reshape(-1, len(weight)) for tensor in (grad, x))
        d_x, d_weight = _gradients(*rows, weight, *ctx.form, ctx.needs_input_grad[1])
        return d_x.view(x.shape), d_weight, None, None
