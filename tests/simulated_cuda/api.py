"""Makes `torch.cuda` answer for the device."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor

from simulated_cuda import collectives, compiler, counts, cuda_only, kernels

NAME = "Simulated CUDA device"


class Event:
    def __init__(self, *args, **kwargs):
        self.record()

    def record(self, stream=None):
        self.time = time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        counts.sync()

    def elapsed_time(self, later):
        return (later.time - self.time) * 1e3


class Stream(nullcontext):
    device, cuda_stream = kernels.DEVICE, 0

    def __init__(self, *args, **kwargs):
        super().__init__(self)

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def record_event(self, event=None):
        return event or Event()

    def synchronize(self):
        counts.sync()


class Selection(nullcontext):
    """There is one device to select."""


def _constant(value):
    return lambda *args, **kwargs: value


def _reading(number):
    return lambda *args, **kwargs: number.value


def _properties(device=None):
    card = {"name": NAME, "major": 9, "minor": 0, "multi_processor_count": 132}
    return SimpleNamespace(**card, total_memory=counts.capacity.value, memory_clock_rate=2619000, memory_bus_width=5120)


def _functions():
    """Each is an object of its own, since Dynamo tells them apart by that."""
    generator, stream = kernels.generator, Stream()
    return {
        **{name: _constant(None) for name in ["init", "_lazy_init", "set_device", "empty_cache"]},
        **{name: _constant(True) for name in ["is_available", "is_initialized", "is_bf16_supported"]},
        **{name: _constant(False) for name in ["is_current_stream_capturing", "_is_in_bad_fork"]},
        **{name: _constant(stream) for name in ["current_stream", "default_stream"]},
        **{name: _reading(counts.live) for name in ["memory_allocated", "memory_reserved"]},
        **{name: _reading(counts.peak) for name in ["max_memory_allocated", "max_memory_reserved"]},
        **{name: lambda seed: generator.manual_seed(seed ^ 1) for name in ["manual_seed", "manual_seed_all"]},
        "_initialized": True,
        "Event": Event,
        "Stream": Stream,
        "stream": lambda stream: nullcontext(),
        "device": Selection,
        "device_count": _reading(counts.devices),
        "current_device": _reading(counts.index),
        "get_device_capability": _constant((9, 0)),
        "get_device_name": _constant(NAME),
        "get_device_properties": _properties,
        "memory_stats": _constant({}),
        "mem_get_info": lambda device=None: (counts.capacity.value - counts.live.value, counts.capacity.value),
        "reset_peak_memory_stats": lambda device=None: setattr(counts.peak, "value", counts.live.value),
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "synchronize": lambda device=None: counts.sync(),
        "set_sync_debug_mode": lambda mode: setattr(counts, "warn_of_syncs", mode == "warn"),
    }


def _mend_storages():
    """A CPU build can neither resize nor construct a bare CUDA storage."""
    resize, deepcopy = torch.UntypedStorage.resize_, Tensor.__deepcopy__

    def resize_(storage, size):
        (torch.ops.simulated_cuda.resize_storage if storage.device.type == "cuda" else resize)(storage, size)
        return storage

    def copy(tensor, memo):
        if tensor.is_cuda and type(tensor) is Tensor:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return deepcopy(tensor, memo)

    torch.UntypedStorage.resize_, Tensor.__deepcopy__, Tensor.record_stream = resize_, copy, _constant(None)


def install():
    vars(torch.cuda).update(_functions())
    torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = _constant(None), _constant(None)
    _mend_storages()
    kernels.forward_aten()
    cuda_only.install()
    collectives.install()
    compiler.install()
