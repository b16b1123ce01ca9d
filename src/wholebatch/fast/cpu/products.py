"""Matrix products in fp32 on a CPU, through the faster of torch's two libraries.

torch gives them to MKL, which on some processors leaves the widest instructions unused. oneDNN uses them on all.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from wholebatch.fast.patch import Unsupported, as_unsupported
from wholebatch.fast.precision import require_same
from wholebatch.swaps import Swap

_WORTHWHILE = 1.3  # Far from both a tie and the gain where there is one, so that a machine always chooses alike.
_NARROWEST = 64  # For thinner matrices, preparing oneDNN's kernel costs more than it saves.
_torch_linear = F.linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Equals `F.linear`, without gradients."""
    return (_onednn_linear if _suits(x, weight) else _torch_linear)(x, weight, bias)


def swaps(device: torch.device) -> list[Swap]:
    """What sends every linear layer to oneDNN, if that is faster here."""
    return [(F, "linear", _linear)] if device.type == "cpu" and F.linear is _torch_linear and onednn_is_faster() else []


def decoding_swaps(device: torch.device) -> list[Swap]:
    """For generating a few rows. MKL copies a product's right factor, which would take half of the time."""
    return [(F, "linear", _weight_first)] if device.type == "cpu" and F.linear is _torch_linear else []


def _weight_first(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _are_plain(input, weight) or input.shape[:-1].numel() >= _NARROWEST:
        return _torch_linear(input, weight, bias)
    output = (weight @ input.reshape(-1, input.shape[-1]).T).T.contiguous().view(*input.shape[:-1], len(weight))
    return output if bias is None else output + bias


@cache
def onednn_is_faster() -> bool:
    """Times the three products of a linear layer, for about a twentieth of a second."""
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    x, weight = torch.ones(2, 512, 512, dtype=torch.float32, device="cpu")

    def seconds(product: Callable[..., Tensor]) -> float:
        start = time.perf_counter()
        for pair in ((x, weight), (x, weight.T), (x.T, weight.T)):
            product(*pair, None)
        return time.perf_counter() - start

    torchs, onednns = zip(*((seconds(_torch_linear), seconds(_onednn_linear)) for _ in range(5)), strict=True)
    return min(torchs) > _WORTHWHILE * min(onednns) and _is_right()


def _is_right() -> bool:
    generator, shapes = torch.Generator().manual_seed(0), [(70, 65), (72, 65), (72,)]
    with suppress(Unsupported), as_unsupported(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        inputs = [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]
        inputs = [tensor.requires_grad_() for tensor in inputs]
        require_same(partial(_Linear.apply, *inputs), partial(_torch_linear, *inputs), inputs, [torch.float32])
        return True
    return False


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, dense, None if bias is None else bias.contiguous(), "none", [], "")


def _are_plain(x: Tensor, weight: Tensor) -> bool:
    return (
        all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in (x, weight))
        and x.layout == weight.layout == torch.strided
        and not x.is_nested
        and x.shape[-1:] == weight.shape[1:]
        and weight.ndim == 2
        and not torch.is_autocast_enabled("cpu")
    )


def is_faster() -> bool:
    """Whether `linear` may use oneDNN."""
    return bool(torch.backends.mkldnn.enabled) and onednn_is_faster()


def _suits(x: Tensor, weight: Tensor) -> bool:
    return _fits(x, weight) and is_faster()


def _fits(x: Tensor, weight: Tensor) -> bool:
    return _are_plain(x, weight) and min(*weight.shape, x.shape[:-1].numel()) >= _NARROWEST


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    transformed = traced or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if transformed or not _suits(input, weight):
        return _torch_linear(input, weight, bias)
    if bias is not None and (bias.shape, bias.dtype) != (weight.shape[:1], weight.dtype):
        return _torch_linear(input, weight, bias)
    return _Linear.apply(input, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _onednn_linear(x, weight, bias).detach()  # Not a view, so that the model may edit it in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        product, rows = (
            _torch_linear if torch.is_grad_enabled() or not _fits(grad, weight.T) else _onednn_linear,
            grad.reshape(-1, len(weight)),
        )
        return (
            product(grad, weight.T, None) if needs_x else None,
            product(rows.T, x.flatten(0, -2).T, None) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )
