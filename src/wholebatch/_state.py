"""The state that a forward pass changes besides its output: generators and buffers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from wholebatch import _tree
from wholebatch._errors import notice


class RandomState:
    """The state of the host's generator and of those of some devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._host = torch.get_rng_state()
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


class Snapshot:
    """The generators, and the buffers of some modules."""

    def __init__(self, devices: Iterable[torch.device], modules: Iterable[nn.Module]) -> None:
        self._random = RandomState(devices)
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def restore(self) -> None:
        self._random.restore()
        for module, name, buffer, value in self._buffers:
            # Through `.data`, because a graph that is still to be differentiated may have saved the buffer.
            buffer.data.copy_(value)
            setattr(module, name, buffer)


def with_statistics(model: nn.Module) -> list[nn.Module]:
    """The modules that update running statistics when they run."""
    return [module for module in _tree.modules(model) if module.training and vars(module).get("track_running_stats")]


def mixes_rows(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and (module.training or not module.track_running_stats)


def warn_of_batch_norm(model: nn.Module) -> bool:
    """Give a notice if a layer lets the rows of a pass change each other, and say whether one does."""
    if found := any(map(mixes_rows, _tree.modules(model))):
        notice(
            "BatchNorm in training mode normalises each pass by its own rows, so the gradient is not that of the "
            "whole batch. Put those layers in eval mode, or use GroupNorm or LayerNorm."
        )
    return found


@contextmanager
def eval_and_restore(model: nn.Module, devices: Iterable[torch.device]) -> Iterator[None]:
    """Run the model without dropout, then put back its modes, its buffers and the generators.

    Evaluation mode is the only switch that reaches functional dropout. BatchNorm keeps its mode, since that changes
    what is computed, and so do recurrent layers, which cuDNN differentiates only in training mode.
    """
    modes = {module: module.training for module in model.modules()}
    rates = {module: module.dropout for module in modes if isinstance(module, nn.RNNBase)}
    snapshot = Snapshot(devices, modes)
    for module in modes:
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0
        elif not isinstance(module, _BatchNorm):
            module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for recurrent, rate in rates.items():
            recurrent.dropout = rate
        snapshot.restore()
