"""The fast paths that serve any objective. They last for a whole step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from wholebatch.fast.cpu import dropout, products
from wholebatch.swaps import swapped


@contextmanager
def applied(model: nn.Module, device: torch.device) -> Iterator[None]:
    # cuDNN's attention builds a plan for each shape, and every pass has its own.
    kernels = torch.backends.cuda
    cudnn = kernels.cudnn_sdp_enabled()
    kernels.enable_cudnn_sdp(cudnn and not (kernels.flash_sdp_enabled() and kernels.mem_efficient_sdp_enabled()))
    try:
        with swapped([*dropout.swaps(model), *products.swaps(device)]):
            yield
    finally:
        kernels.enable_cudnn_sdp(cudnn)


def optimizations(device: torch.device, fast: bool) -> dict[str, str]:
    if not fast or device.type != "cpu":
        return dict.fromkeys(["dropout", "onednn"], "it is not on a CPU" if fast else "fast=False")
    faster = products.is_faster()
    return {"dropout": "on", "onednn": "on" if faster else "it is disabled, or no faster on this processor"}
