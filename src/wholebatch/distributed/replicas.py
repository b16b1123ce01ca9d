"""Parameters of which every process holds a whole copy: one broadcast, then one reduction per step."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.distributed.communicator import Communicator

BUCKET_BYTES = 25 << 20


def broadcast(tensors: Mapping[str, Tensor], comm: Communicator) -> None:
    """Make every process's tensors equal to the first one's."""
    if comm.size == 1:
        return
    described = comm.all_gather_or_raise(
        [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]
    )
    for rank, theirs in enumerate(described):
        if theirs != described[0]:
            odd = min(set(theirs) ^ set(described[0]), key=str, default=("the order of their parameters",))
            raise ValueError(f"The models of ranks 0 and {rank} differ in {odd[0]}.")
    for tensor in tensors.values():
        if tensor.layout != torch.strided:
            first = comm.all_gather_or_raise(None if comm.rank else tensor.detach().cpu())[0]
            tensor.data = first.to(tensor.device)  # type: ignore[union-attr]
        elif tensor.numel() and not tensor.is_meta:
            # Of an expanded tensor, each element once.
            comm.broadcast_(tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())])


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class GradReducer:
    """One step's gradient, kept apart from what `.grad` held before, and summed in at least fp32.

    Buckets are reduced in the same order everywhere, each as soon as the last backward pass is done with it. When
    that is, is learnt from earlier steps: `expected` says how often a last pass has reached each parameter. A
    gradient that comes later than that is reduced separately, so the guess costs time at worst.
    """

    def __init__(
        self, parameters: Sequence[Any], comm: Communicator, expected: Counter[int], *, reduce: bool = True
    ) -> None:
        """Without `reduce` it only sums over passes, for parameters that an engine sums over processes."""
        self._parameters, self._comm, self._expected = parameters, comm, expected
        self._narrow = [parameter for parameter in parameters if parameter.dtype != _wide(parameter.dtype)]
        self._sums: dict[nn.Parameter, Tensor] = {}
        self._used: set[nn.Parameter] = set()
        self._sparse: set[nn.Parameter] = set()
        self._buckets = _buckets(parameters) if reduce and comm.size > 1 else []
        self._started: list[tuple[Tensor, Any]] = []
        self._reduced: dict[nn.Parameter, Tensor] = {}
        self._earlier = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None

    @contextmanager
    def backward(self, last: bool) -> Iterator[None]:
        """Surrounds each backward pass."""
        for parameter in self._narrow:
            if (total := self._take(parameter)) is not None:
                self._sums[parameter] = total
        if not (last and self._buckets):
            yield
            return
        seen: Counter[int] = Counter()

        def arrived(parameter: Tensor) -> None:
            seen[id(parameter)] += 1
            while self._expected and len(self._started) < len(self._buckets):
                # From the end, where the parameter that is still missing usually is.
                if any(seen[id(p)] < self._expected[id(p)] for p in reversed(self._buckets[len(self._started)])):
                    break
                self._start_next()

        hooks = [parameter.register_post_accumulate_grad_hook(arrived) for parameter in self._parameters]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        self._expected |= seen

    def finish_buckets(self) -> None:
        """Take part in every bucket's sum. After an error here, the other processes still wait for `abandon`."""
        if self._buckets:
            with self._comm.timer("communication"):
                while len(self._started) < len(self._buckets):
                    self._start_next()
                for _, work in self._started:
                    work.wait()

    def reduce(self) -> None:
        """Sum over the processes. Ends with an exchange."""
        if not self._buckets:
            self._comm.all_gather_or_raise(None)
            return
        self.finish_buckets()
        for bucket, (flat, _) in zip(self._buckets, self._started, strict=True):
            for parameter, part in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
                self._reduced[parameter] = part.view(parameter.shape).to(parameter.device)
        mine = bytes((p in self._used) | (p.grad is not None) << 1 | (p in self._sparse) << 2 for p in self._parameters)
        flags = 0
        for theirs in self._comm.all_gather_or_raise(mine):
            flags |= int.from_bytes(theirs)
        flagged = list(zip(self._parameters, flags.to_bytes(len(mine)), strict=True))
        if late := {parameter: self._dense(parameter).contiguous() for parameter, flag in flagged if flag & 2}:
            self._comm.all_gather_or_raise(None)  # A process may have had no memory for them.
        for parameter, flag in flagged:
            if flag & 2:
                self._reduced[parameter] += self._comm.sum_(late.pop(parameter))
            if not flag & 3:
                del self._reduced[parameter]
            elif flag & 4:
                self._reduced[parameter] = self._reduced[parameter].to_sparse(1)

    def abandon(self) -> None:
        """Take part in the reduction that the other processes are heading for, with nothing to add."""
        self._drop()
        self.finish_buckets()

    def commit(self, divisor: float = 1) -> None:
        """Add the step's gradient to `.grad`."""
        for parameter, earlier in zip(self._parameters, self._earlier, strict=True):
            new = self._reduced.pop(parameter, None) if self._buckets else self._take(parameter, widen=False)
            if new is not None and divisor != 1:
                new = new / divisor
            if new is not None and earlier is not None:
                new = (new + earlier).to(parameter.dtype) if earlier.is_sparse else earlier.add_(new)
            elif new is not None and not new.is_sparse and new.stride() != parameter.stride():
                new = torch.empty_like(parameter).copy_(new)  # Fused optimizers need the parameter's memory layout.
            parameter.grad = earlier if new is None else new.to(parameter.dtype)

    def take(self) -> dict[nn.Parameter, Tensor]:
        """Remove and return this process's sums, with zeros for the parameters that it did not use."""
        return {parameter: self._dense(parameter) for parameter in self._parameters}

    def restore(self) -> None:
        """Leave `.grad` as it was before the step."""
        self._drop()
        for parameter, earlier in zip(self._parameters, self._earlier, strict=True):
            parameter.grad = earlier

    def _drop(self) -> None:
        self._sums.clear()
        for parameter in self._parameters:
            parameter.grad = None

    def _take(self, parameter: nn.Parameter, widen: bool = True) -> Tensor | None:
        """Remove and return what the parameter has gathered so far."""
        total, new = self._sums.pop(parameter, None), parameter.grad
        parameter.grad = None
        if new is None:
            return total
        if total is None:
            return new.to(_wide(new.dtype)) if widen else new
        return total.add_(new)

    def _dense(self, parameter: nn.Parameter) -> Tensor:
        total = self._take(parameter)
        if total is None:
            return torch.zeros(parameter.shape, dtype=_wide(parameter.dtype), device=parameter.device)
        self._used.add(parameter)
        if total.is_sparse:
            self._sparse.add(parameter)
        return total.to_dense()

    def _start_next(self) -> None:
        bucket = self._buckets[len(self._started)]
        flat = torch.cat([self._dense(parameter).reshape(-1) for parameter in bucket])
        flat = flat.to(self._comm.comm_device(flat.device))
        self._started.append((flat, self._comm.start_sum(flat)))


def _buckets(parameters: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Runs of parameters of one device and type, last first, as a backward pass reaches them."""
    buckets: list[list[nn.Parameter]] = []
    size, kind = 0, None
    for parameter in reversed(parameters):
        dtype = _wide(parameter.dtype)
        if (parameter.device, dtype) != kind or size >= BUCKET_BYTES:
            buckets.append([])
            size, kind = 0, (parameter.device, dtype)
        buckets[-1].append(parameter)
        size += parameter.numel() * dtype.itemsize
    return buckets
