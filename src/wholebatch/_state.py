"""The state that a forward pass changes besides its output: generators and buffers."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from wholebatch import _tree
from wholebatch._errors import notice

_SMALL_BUFFER = 1 << 16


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
    """The generators, the autocast state, and the buffers of some modules with the numbers that they keep beside them.

    A buffer of more than `limit` elements is nearly always a constant. It is copied only if it has changed `since`.
    """

    def __init__(
        self,
        devices: Iterable[torch.device],
        modules: Iterable[nn.Module],
        limit: float = _SMALL_BUFFER,
        since: "Snapshot | None" = None,
    ) -> None:
        self._devices, self._modules = list(devices), list(modules)
        self._random, self._autocast = RandomState(self._devices), autocast_state(self._devices)
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (owner, {name: value for name, value in owner.items() if isinstance(value, int | float | Tensor | None)})
            for module in self._modules
            for owner in (vars(module), module._buffers)
        ]
        buffers = [x for module in self._modules for x in module._buffers.values() if _is_writable(x)]
        self._versions = {buffer: buffer._version for buffer in buffers}
        changed = {x for x, version in since._versions.items() if x._version != version} if since else ()
        self._copies = [(x, x.detach().clone()) for x in buffers if x.numel() <= limit or x in changed]

    def restore(self) -> None:
        """Put back the generators and the buffers."""
        self._random.restore()
        for owner, values in self._attributes:
            owner.update(values)
        for buffer, value in self._copies:
            # Through `.data`, because a graph that is still to be differentiated may have saved the buffer.
            if buffer.shape == value.shape:
                buffer.data.copy_(value)
            else:
                buffer.data = value.clone()

    @contextmanager
    def replay(self) -> Iterator[None]:
        """The block starts from this state, and leaves no trace in the present one."""
        present = Snapshot(self._devices, self._modules, since=self)
        self.restore()
        with ExitStack() as undo:
            undo.callback(present.restore)
            for kind, dtype in set(self._autocast) - set(present._autocast):
                undo.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            yield


def autocast_state(devices: Iterable[torch.device]) -> tuple[tuple[str, torch.dtype | None], ...]:
    kinds = sorted({"cpu", *(device.type for device in devices)} - {"meta"})
    return tuple((kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None) for kind in kinds)


def with_buffers(model: nn.Module) -> list[nn.Module]:
    """The modules that may change a buffer when they run."""
    found = (module for module in _tree.modules(model) if module._buffers)
    return [module for module in found if module.training or not isinstance(module, _BatchNorm)]


def _is_writable(buffer: Tensor | None) -> TypeGuard[Tensor]:
    """A sparse or expanded tensor cannot be written to in place."""
    if buffer is None or buffer.layout != torch.strided or buffer.is_inference():
        return False
    return all(stride or size < 2 for size, stride in zip(buffer.shape, buffer.stride(), strict=True))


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
    snapshot = Snapshot(devices, with_buffers(model), limit=math.inf)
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
