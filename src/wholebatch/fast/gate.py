"""The gated activation of a feed-forward block as one kernel on a GPU, which saves its inputs alone for backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch.fast.fusion import Fused
from wholebatch.fast.layers import Rewrite, random_copy
from wholebatch.fast.passes import On
from wholebatch.fast.patch import Unsupported, is_hooked
from wholebatch.fast.trial import Trial

_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_KINDS = ("silu", "tanh", "none")  # The last two are approximations of GELU.


def verify(trial: Trial, on: On) -> Rewrite:
    """Takes each block that is shown to be `down_proj(activation(gate_proj(x)) * up_proj(x))`."""
    if trial.context.device.type != "cuda":
        raise Unsupported("it is not on a GPU")
    found = ((module, _kind(module)) for module in trial.model.modules() if module._modules.keys() == _PARTS)
    stand_ins = [(block, "forward", partial(_forward, kind)) for block, kind in found if kind]
    rewrite = Rewrite(stand_ins).verified(trial, lambda block: _with(block, torch.sin, torch.cos))
    if _product.failed:
        raise Unsupported("its kernel does not compile")
    return rewrite


def _with(block: Any, gate: Callable[[Tensor], Tensor], up: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a block with functions in place of its projections, which may be large or sharded."""
    copy = object.__new__(type(block))
    vars(copy).update(vars(block), _modules={}, act_fn=random_copy(block.act_fn))
    vars(copy).update(gate_proj=gate, up_proj=up, down_proj=lambda x: x + 1)
    return copy


def _kind(module: Any) -> str | None:
    owns = [*module.parameters(recurse=False), *module.buffers(recurse=False), *module.act_fn.parameters()]
    if owns or "forward" in vars(module.act_fn) or any("drop" in name for name in vars(module)):
        return None
    values = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    gate, up = (values * values.new_tensor([[1], [4], [1e4]]))[:, None]  # The large row shows any clamping.
    try:
        own = type(module).forward(_with(module, lambda _: gate, lambda _: up), gate)
        return next((kind for kind in _KINDS if torch.allclose(own, _gated(gate, up, kind) + 1, 1e-7, 1e-7)), None)
    except Exception:  # It takes other arguments or other shapes.
        return None


def _forward(kind: str, module: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or not args[0].is_cuda or is_hooked(module.act_fn, ("deepspeed.",)):
        return NotImplemented
    return module.down_proj(_Gated.apply(module.gate_proj(args[0]), module.up_proj(args[0]), kind))


def _gated(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    return (F.silu(gate) if kind == "silu" else F.gelu(gate, approximate=kind)) * up


def _gated_backward(grad: Tensor, gate: Tensor, up: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    aten = torch.ops.aten
    if kind == "silu":
        return aten.silu_backward(grad * up, gate), _gated(gate, grad, kind)
    return aten.gelu_backward(grad * up, gate, approximate=kind), _gated(gate, grad, kind)


_product = Fused("the gated activation", _gated)
_gradients = Fused("the gated activation's gradient", _gated_backward)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kind: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kind = kind
        return _product(*_by_token(gate, up), kind).view(gate.shape).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = _gradients(*_by_token(grad, *ctx.saved_tensors), ctx.kind)
        return *(x.view(grad.shape) for x in grads), None


def _by_token(*tensors: Tensor) -> list[Tensor]:
    return [x.reshape(-1, x.shape[-1]) for x in tensors]
