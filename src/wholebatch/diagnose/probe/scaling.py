"""Timing larger passes on the script's own model, once its training is over.

Whether a pass is too small depends on the model and the device, which no count can tell.
"""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .inputs import tensors

MOST_ROWS = 8
"""Passes of more rows than this are not worth enlarging."""
MOST_CALLS = 32


@dataclass(frozen=True)
class Call:
    """A call of the model that can be made again."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    main: Tensor
    autocast: torch.dtype | None
    replayed: bool

    def run(self, copies: int = 1) -> None:
        """Forward and backward on `copies` times the rows."""
        args, kwargs = (_repeat(value, len(self.main), copies) for value in (self.args, self.kwargs))
        with torch.autocast(self.main.device.type, self.autocast, enabled=self.autocast is not None):
            if self.replayed:
                with torch.no_grad():
                    self.module(*args, **kwargs)
            output = self.module(*args, **kwargs)
        # With a loss among the outputs, the others are by-products that the script does not differentiate.
        outputs = [(name, t) for name, t in tensors(output) if t.requires_grad]
        chosen = [t for name, t in outputs if name == "loss"] or [t for _, t in outputs[:1]]
        torch.autograd.backward([t.mean() for t in chosen])
        if self.main.is_cuda:
            torch.cuda.synchronize(self.main.device)


@torch.enable_grad()
def measure(models: Sequence[Sequence[Call]]) -> tuple[int, float]:
    """The best number of rows, and how many times less a row then costs, given each model's calls in a step."""
    typical = [sorted(calls, key=_size)[len(calls) // 2] for calls in models]
    largest = [max(calls, key=_size) for calls in models]  # a larger pass is padded to its longest row
    rows, most = len(typical[0].main), max(map(len, models))
    best = rows, 1.0
    room = min(_copies_that_fit(call) for call in largest)
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        for copies in sorted({min(copies, most) for copies in (4, 16, MOST_CALLS)}):
            if copies > room:
                break
            small, large = _fastest((typical, 1), (largest, copies))
            if copies * small / large < 1.15 * best[1]:
                break
            best = rows * copies, copies * small / large
    return best


def _fastest(*variants: tuple[Sequence[Call], int]) -> list[float]:
    """Each variant's best time. They take turns, so that a busy moment of the machine cannot favour one."""
    best = [float("inf")] * len(variants)
    deadline = time.perf_counter() + 1
    for attempt in range(15):
        for index, (calls, copies) in enumerate(variants):
            start = time.perf_counter()
            for call in calls:
                call.run(copies)
            best[index] = min(best[index], time.perf_counter() - start)
        if attempt and time.perf_counter() > deadline:
            break
    return best


def _copies_that_fit(call: Call) -> float:
    """A GPU that runs out of memory raises an error. A host kills the process, so there it must be foreseen."""
    if call.main.is_cuda:
        return MOST_CALLS
    weights = {parameter.untyped_storage().data_ptr() for parameter in call.module.parameters()}
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call.run()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return memory / 16 / max(sum(size for address, size in saved.items() if address not in weights), 1)


def _size(call: Call) -> int:
    return call.main.numel()


def _repeat(value: Any, rows: int, copies: int) -> Any:
    if copies == 1:
        return value
    if isinstance(value, Tensor):
        return torch.cat([value] * copies) if value.dim() and len(value) == rows else value
    if isinstance(value, Mapping):
        return {key: _repeat(item, rows, copies) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_repeat(item, rows, copies) for item in value)
    return value
