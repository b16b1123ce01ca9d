"""The precision that a model computes in, and how far rounding alone can move its output."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type that a matrix product with `tensor` has here, under autocast or not."""
    device = tensor.device.type
    if tensor.dtype != torch.float64 and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def agree(got: Tensor, expected: Tensor, dtypes: Iterable[torch.dtype]) -> bool:
    """Whether two results of a few operations in these types differ by no more than their rounding."""
    bound = max(1e-4, *(2 * torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point))
    got, expected = got.cpu().double(), expected.cpu().double()
    return got.shape == expected.shape and bool((got - expected).norm() <= bound * expected.norm())


def tolerance(model: nn.Module) -> float:
    """The relative error at which half the digits of the model's coarsest arithmetic still agree."""
    # transformers computes norms and rotations in fp32 even in a float64 model.
    dtypes = {torch.float32}
    for parameter in model.parameters():
        if parameter.is_floating_point():
            dtypes.add(compute_dtype(parameter))
        elif parameter.dtype == torch.int8:  # 8-bit layers round their inputs to about as many bits as bf16 has
            dtypes.add(torch.bfloat16)
        if parameter.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)
    dtypes |= {getattr(module, "compute_dtype", None) or torch.float32 for module in model.modules()}
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1) ** 0.5
