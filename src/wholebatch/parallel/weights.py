"""Moving weights between the first process, which alone loads and exports a model, and the shards of all."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.parallel.peers import Peers
from wholebatch.parallel.quantised import Code


class Weights:
    """A model that is real on the first process, and may be on the meta device, and not quantised, on the others."""

    def __init__(self, model: nn.Module, device: torch.device, peers: Peers) -> None:
        self._model, self._device, self._peers = model, device, peers
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._kinds = peers.lead(self._describe)
        self._quantised: dict[str, tuple[type, dict[str, Any]]] = {}
        for name, layer in model.named_modules():
            for key, buffer in list(layer.named_buffers(recurse=False)):
                setattr(layer, key, self._broadcast(f"{name}.{key}".lstrip("."), buffer))
        codes = {name: code for name, layer in model.named_modules() if (code := Code.of(layer))}
        for name in peers.lead(lambda: list(codes)):
            peers.lead(partial(codes.__getitem__, name)).to(device).install(model.get_submodule(name))

    def receive(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        """Make those that are not yet whole on every process's device so, in place, and return them."""
        received = [parameter for parameter in parameters if id(parameter) in self._names]
        for parameter in received:
            name = self._names.pop(id(parameter))
            if type(parameter) is not nn.Parameter:
                # An 8-bit weight has itself as an attribute too, which would keep it whole.
                self._quantised[name] = type(parameter), vars(parameter) | {"CB": None}
            torch.utils.swap_tensors(parameter, nn.Parameter(self._broadcast(name, parameter), parameter.requires_grad))
        return received

    @contextmanager
    def whole(self, gather: Callable[[nn.Parameter], Tensor]) -> Iterator[None]:
        """Inside, the first process's model has on its host what `gather` returns for each parameter."""
        found: dict[Tensor | None, Any] = {}
        for name, parameter in self._model.named_parameters():
            tensor = gather(parameter)
            if self._peers.rank == 0:
                kind, attributes = self._quantised.get(name, (nn.Parameter, {}))
                found[parameter] = Tensor._make_subclass(kind, tensor.cpu(), parameter.requires_grad)
                vars(found[parameter]).update(attributes)
        with ExitStack() as undo:
            for layer in self._model.modules():
                for key, shard in list(layer._parameters.items()):
                    if shard in found:
                        layer._parameters[key] = found[shard]
                        undo.callback(layer._parameters.__setitem__, key, shard)
            yield

    def _describe(self) -> dict[str, tuple[torch.Size, torch.dtype]]:
        tensors = [*self._model.named_parameters(), *self._model.named_buffers(remove_duplicate=False)]
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors}

    def _broadcast(self, name: str, tensor: Tensor) -> Tensor:
        shape, dtype = self._kinds[name]
        copy = torch.empty(shape, dtype=dtype, device=self._device)
        if self._peers.rank == 0:
            copy.copy_(tensor.data)
        if copy.numel():
            self._peers.broadcast_(copy)
        return copy
