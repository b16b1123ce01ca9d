"""Linear layers whose frozen weight is bytes, which any engine can shard, and is dequantised at each use."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Code:
    """What turns a bitsandbytes layer's bytes into its weight: the `QuantState` of 4 bits, or the row scales of 8."""

    state: Any

    @staticmethod
    def of(layer: Any) -> "Code | None":
        if type(layer).__module__.startswith("bitsandbytes"):
            if hasattr(layer.weight, "quant_state"):
                return Code(layer.weight.quant_state)
            return Code((layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB)[:, None] / 127)
        return None

    def to(self, device: torch.device) -> "Code":
        if isinstance(self.state, Tensor):
            return Code(self.state.to(device))
        state = copy.deepcopy(self.state)
        state.to(device)
        return Code(state)

    def decode(self, weight: Tensor) -> Tensor:
        if isinstance(self.state, Tensor):
            return weight.data * self.state.to(weight.device)
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, self.state)

    def install(self, layer: nn.Module) -> None:
        """Make a layer compute `F.linear(x, decode(layer.weight), layer.bias)`."""
        layer.forward = partial(_forward, layer, self)


def _forward(layer: Any, code: Code, x: Tensor) -> Tensor:
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    output = _Product.apply(x.to(dtype), layer.weight, code)
    return output if layer.bias is None else output + layer.bias.to(dtype)


class _Product(torch.autograd.Function):
    """`F.linear(x, code.decode(weight))`, with only the bytes kept for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, code: Code) -> Tensor:
        ctx.code = code
        ctx.save_for_backward(weight)
        return F.linear(x, code.decode(weight).to(x.dtype)).detach()  # Not a view, so that PEFT may add to it in place.

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return slope @ ctx.code.decode(*ctx.saved_tensors).to(slope.dtype), None, None
