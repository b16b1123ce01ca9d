"""How much memory a process has, uses, and spends on a graph."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_USABLE = {"cpu": 0.7, "cuda": 0.9}  # Of what is free. A host that runs out kills the process, so it gets more slack.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CGROUPS = [
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
]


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
        return limit - max(0, _resident() - _idle_heap())
    return _USABLE["cpu"] * (_host_free() / int(os.environ.get("LOCAL_WORLD_SIZE", "1")) + _idle_heap())


class Heap:
    """Watches the host's memory during a step, in which `allowed` more bytes may come into use.

    Kept graphs can take several times the bytes of their tensors. glibc cannot put an aligned block into the hole that
    a temporary of the same size left between them, and such holes stay resident.
    """

    def __init__(self, allowed: float) -> None:
        self._start = _resident()
        self._full = max(0, self._start - _idle_heap()) + allowed

    def full(self, graph: float) -> bool:
        """Whether the process has had to grow, and has no room to grow by another graph."""
        return _resident() > max(self._start + graph / 2, self._full - graph)


def _resident() -> int:
    return _field("/proc/self/status", "VmRSS:") * 1024


def _field(file: str, key: str) -> int:
    """The number after `key` in a file of the kernel's, or 0 where there is none."""
    with suppress(OSError, ValueError):
        words = Path(file).read_text().split()
        return int(words[words.index(key) + 1])
    return 0


def _host_free() -> float:
    free: float = _field("/proc/meminfo", "MemAvailable:") * 1024
    if not free:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2 if hasattr(os, "sysconf") else 4 << 30
    for limit, stat, key in _CGROUPS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - _field(stat, key))
    return free


class _MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


@cache
def _mallinfo() -> Any:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if function is not None:
        function.restype = _MallocInfo
    return function


def _idle_heap() -> int:
    """What glibc has kept of earlier graphs. It counts as resident, but the next graph reuses it."""
    return _mallinfo()().free if _mallinfo() else 0


@cache
def keep_heap() -> None:
    """Make glibc keep the memory of a freed graph for the next one, as a GPU's allocator does.

    Otherwise it goes back to the system after each pass, and faulting it in again takes up to a fifth of a step.
    """
    if _mallinfo() and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        # The larger size covers a chunk of logits, or a small vocabulary's gradient. Older versions refuse it.
        for size in (32 << 20, 128 << 20):
            mallopt(_M_MMAP_THRESHOLD, size)


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return _field("/proc/self/status", "VmHWM:") * 1024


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
def graph_bytes(model: nn.Module) -> Iterator[dict[int, int]]:
    """Fills the dict with the size of each storage that autograd saves inside the block, the weights aside."""
    weights = {_storage(parameter)[0] for parameter in model.parameters()}
    storages: dict[int, int] = {}

    def pack(tensor: Tensor) -> tuple[Tensor, int]:
        address, size = _storage(tensor)
        if address not in weights and not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            storages[address] = size
        # A parameter stays itself, since an engine may free its data now and put it back for the backward pass.
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach(), tensor._version

    def unpack(packed: tuple[Tensor, int]) -> Tensor:
        tensor, version = packed
        if tensor._version != version:  # Autograd leaves this check to whoever installs hooks.
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)} that the gradient needs was modified by an inplace operation."
            )
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield storages
