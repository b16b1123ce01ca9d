"""8-bit layers whose output for a row does not depend on the rows beside it, or on rounding.

bitsandbytes rounds a layer's input to 8 bits too, except in the columns where any row of the pass has an outlier. With
that exception rows affect each other. Without it outliers swamp the rest, and the least difference between layouts
still tips some value to its neighbour. So only the weights stay in 8 bits, as with 4.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch.fast.precision import compute_dtype


def keep_inputs_whole(model: nn.Module) -> None:
    """Make each 8-bit layer of `model` compute `F.linear(x, dequantised weight, bias)`."""
    layer: Any
    for layer in model.modules():
        if type(layer).__name__ == "Linear8bitLt" and not hasattr(layer, "base_layer"):
            largest = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
            layer.forward = partial(_forward, layer, largest[:, None] / 127)


def _forward(layer: Any, scales: Tensor, x: Tensor) -> Tensor:
    output = _Product.apply(x.to(compute_dtype(x)), layer.weight.data, scales.to(x.device))
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


class _Product(torch.autograd.Function):
    """`F.linear(x, weight * scales)`, with only the 8-bit weight kept for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(weight, scales)
        return F.linear(x, (weight * scales).to(x.dtype)).detach()  # Not a view, so that PEFT may add to it in place.

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        weight, scales = ctx.saved_tensors
        return slope @ (weight * scales).to(slope.dtype), None, None
