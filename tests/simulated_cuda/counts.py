"""The device's memory, and what has been counted since `reset`."""

import ctypes
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

_backend = ctypes.CDLL(os.environ["SIMULATED_CUDA_LIBRARY"], ctypes.RTLD_GLOBAL)
live, peak, capacity, index, devices = (
    ctypes.c_int64.in_dll(_backend, f"simulated_{name}") for name in ("live", "peak", "capacity", "index", "count")
)
capacity.value = int(float(os.environ.get("SIMULATED_CUDA_BYTES", "80e9")))
devices.value = int(os.environ.get("SIMULATED_CUDA_COUNT", "2"))
index.value = int(os.environ.get("LOCAL_RANK", "0"))

launches = Counter()
"""By kernel."""
traffic = Counter()
"""The bytes that each kernel read and wrote, as if there were no cache."""
syncs = Counter()
"""The host's waits for the device, by the line outside torch that caused them."""
pageable = Counter()
"""Copies to the device from memory that is not pinned, by line."""
collectives = Counter()
sent = Counter()
"""The bytes of each collective's largest tensor."""
cudnn_plans = Counter()
"""The shapes of the attention calls that an H100 would give to cuDNN, which builds a plan for each."""

dry = False
"""If set, kernels skip the arithmetic on large tensors, and give zeros. Memory and counts stay right."""
warn_of_syncs = False


def reset():
    for counter in (launches, traffic, syncs, pageable, collectives, sent, cudnn_plans):
        counter.clear()
    peak.value = live.value


def caller():
    """The file and line of the innermost call outside torch and this package."""
    frame = sys._getframe()
    while frame.f_back and {"torch", "simulated_cuda"} & set(Path(frame.f_code.co_filename).parts):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def note(counter):
    file, line = caller()
    counter[f"{'/'.join(Path(file).parts[-2:])}:{line}"] += 1


def sync():
    note(syncs)
    if warn_of_syncs:
        warnings.warn_explicit("called a synchronizing CUDA operation", UserWarning, *caller())
