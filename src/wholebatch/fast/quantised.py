"""Linear layers whose frozen weight is bytes, which any engine can shard, and is dequantised at each use.

bitsandbytes' own 8-bit layer rounds its input to 8 bits too, except in the columns where any row of the pass has an
outlier. With that exception rows affect each other. Without it outliers swamp the rest, and the least difference
between layouts still tips some value to its neighbour. So here only the weights are in 8 bits, as with 4.
"""

import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

READ_DIRECTLY = {
    ("ErgoAttention", "o_proj"),
    ("Gemma3nTextAltUp", "correction_coefs"),
    ("Gemma3nTextAltUp", "prediction_coefs"),
    ("LongcatFlashTopkRouter", "classifier"),
    ("MambaMixer", "dt_proj"),
    ("RwkvFeedForward", "value"),
    ("RwkvSelfAttention", "output"),
}
"""Layers, by their parent's class, whose weight the model reads or rescales without calling them."""


def is_read_directly(parent: nn.Module, name: str) -> bool:
    """Whether the model uses that layer's weight or its type without calling the layer, so that it must stay dense."""
    kind = type(parent).__name__
    if kind.endswith("Mixer") and name in ("x_proj", "dt_proj", "out_proj") and find_spec("mamba_ssm"):
        return True  # Its fused kernel takes all three.
    return (kind, name) in READ_DIRECTLY or (kind.endswith("Indexer") and name == "weights_proj")


def make_dense(model: nn.Module, dtype: torch.dtype) -> None:
    """Put plain layers in the place of those of bitsandbytes that got no quantised weight, or cannot use one."""
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if not (isinstance(layer, nn.Linear) and type(layer).__module__.startswith("bitsandbytes")):
                continue
            code = None if layer.weight.is_meta else Code.of(layer)
            if code is None or is_read_directly(parent, name):
                plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta", dtype=dtype)
                if not layer.weight.is_meta:
                    plain.weight = nn.Parameter((code.decode(layer.weight) if code else layer.weight.data).to(dtype))
                    plain.weight._is_hf_initialized = True  # type: ignore[attr-defined]
                plain.bias = layer.bias
                setattr(parent, name, plain)


@dataclass(frozen=True)
class Code:
    """What turns a layer's bytes into its weight: bitsandbytes' `QuantState` for 4 bits, or each row's peak for 8."""

    state: Any

    @staticmethod
    def of(layer: Any) -> "Code | None":
        """None unless `layer` is a quantised linear layer: ours, or one of bitsandbytes."""
        if isinstance(layer, QuantisedLinear):
            return layer.code
        theirs, state = sys.modules.get("bitsandbytes.nn"), None
        if theirs and isinstance(layer, theirs.Linear4bit):
            state = getattr(layer.weight, "quant_state", None) or layer.quant_state  # A shard has none of its own.
        elif theirs and isinstance(layer, theirs.Linear8bitLt) and layer.weight.dtype == torch.int8:
            state = getattr(layer.weight, "SCB", None) if layer.state.SCB is None else layer.state.SCB
        return None if state is None else Code(state)

    @property
    def device(self) -> torch.device:
        return (self.state if isinstance(self.state, Tensor) else self.state.absmax).device

    def decode(self, weight: Tensor) -> Tensor:
        """The dense weight, of shape (out, in), on the device of the code."""
        packed = weight.data.to(self.device)
        if isinstance(self.state, Tensor):
            return packed * (self.state[:, None] / 127)
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(packed, self.state)


@dataclass(frozen=True)
class Quantiser:
    """Gives the bytes and scales that bitsandbytes' own layers would hold."""

    bits: int
    quant_type: str
    double_quant: bool

    def encode(self, weight: Tensor) -> tuple[Tensor, Code]:
        from bitsandbytes.functional import int8_vectorwise_quant, quantize_4bit

        weight = weight.detach().contiguous()
        if self.bits == 8:
            packed, state, _ = int8_vectorwise_quant(weight.half())
        else:
            packed, state = quantize_4bit(
                weight, blocksize=64, compress_statistics=self.double_quant, quant_type=self.quant_type
            )
        return packed, Code(state)


class QuantisedLinear(nn.Linear):
    """`F.linear(x, code.decode(weight), bias)`. The scales are no buffers, so no engine casts or shards them."""

    def __init__(self, packed: Tensor, code: Code, *, transposed: bool = False) -> None:
        """`transposed` says that the model's files have the weight as (in, out), as GPT-2's do."""
        rows, columns = packed.shape if isinstance(code.state, Tensor) else code.state.shape
        super().__init__(columns, rows, bias=False, device="meta")
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.code, self.transposed = code, transposed

    def forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype
        output = _Product.apply(input.to(dtype), self.weight, self.code)
        return output if self.bias is None else output + self.bias.to(dtype)


class _Product(torch.autograd.Function):
    """`F.linear(x, code.decode(weight))`, with only the bytes kept for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, code: Code) -> Tensor:
        ctx.code = code
        ctx.save_for_backward(weight)
        return F.linear(x, code.decode(weight).to(x.dtype)).detach()  # Not a view, so that PEFT may add to it in place.

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return grad_output @ ctx.code.decode(*ctx.saved_tensors).to(grad_output.dtype), None, None
