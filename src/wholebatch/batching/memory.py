"""How much memory a process has, uses, and spends on a graph."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from wholebatch.batching import heap, host
from wholebatch.swaps import swapped

_USABLE = {"cpu": 0.7, "cuda": 0.9}  # Of what is free. A host that runs out kills the process, so it gets more slack.


def room(devices: Sequence[torch.device], limit: float | None) -> float:
    """The bytes that this process may still take on the fullest of its devices, if it may use `limit` in all."""
    return min(_room(device, limit) for device in devices)


def _room(device: torch.device, limit: float | None) -> float:
    if device.type == "cuda":
        used = torch.cuda.memory_allocated(device)
        if limit is not None:
            return limit - used
        return _USABLE["cuda"] * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used)
    if limit is not None:
        return limit - heap.used()
    return _USABLE["cpu"] * (host.available() + heap.idle())


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return heap.field("/proc/self/status", "VmHWM:") * 1024


def held(tensor: Tensor) -> int:
    """The bytes of a tensor that are on this process."""
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.numel() * local.element_size()


def _storage(tensor: Tensor) -> tuple[int, int]:
    try:
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    except (RuntimeError, NotImplementedError):  # Sparse tensors and wrappers have none of their own.
        return 0, 0


@contextmanager
def graph_bytes(model: nn.Module, guess: int = 0) -> Iterator[dict[int, int]]:
    """Fills the dict with the size of each storage that autograd saves inside the block, the weights aside.

    The caller's own saved-tensor hooks still run, and what they move to another device does not count. `torch.func`
    allows no such hooks, so `guess` stands for what is saved from its first call on.
    """
    weights = {_storage(parameter)[0] for parameter in model.parameters()}
    storages: dict[int, int] = {}
    inner_pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True) or (_pack, _unpack)

    def pack(tensor: Tensor) -> Any:
        packed = inner_pack(tensor)
        if _storage(tensor)[0] not in weights and not isinstance(tensor._base, nn.Parameter):
            kept = [leaf for leaf in tree_leaves(packed) if isinstance(leaf, Tensor)] or [tensor]
            storages.update(_storage(x) for x in kept if x.device == tensor.device and not isinstance(x, nn.Parameter))
        return packed

    def give_way(message: str, at_once: bool = True) -> None:
        if at_once:  # A compiled graph only forbids new hooks.
            hooks.close()
            storages[0] = guess
        forbid(message, at_once)

    forbid = torch._C._autograd._saved_tensors_hooks_disable
    with ExitStack() as hooks, swapped([(torch._C._autograd, "_saved_tensors_hooks_disable", give_way)]):
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        yield storages


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    # A parameter stays itself, since an engine may free its data now and put it back for the backward pass.
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach(), tensor._version


def _unpack(packed: Any) -> Tensor:
    tensor, version = packed
    if tensor._version != version:  # Autograd leaves this check to whoever installs hooks.
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} that the gradient needs was modified by an inplace operation."
        )
    return tensor
